"""The dashboard, in Chromium, against a real relay."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.receiver import Receiver

expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    """Fails the test if the page throws, or breaks its content security policy."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH. On Debian: apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        context, faults = await browser.new_context(), []
        context.set_default_timeout(60_000)
        context.on("weberror", lambda thrown: faults.append(str(thrown.error)))
        context.on(
            "console", lambda said: "Failed to load" in said.text or faults.append(said.text)
        )
        yield await context.new_page()
        await browser.close()
    assert faults == []


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
