"""Short ways to find things on the dashboard."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlencode


def address(relay, **place):
    """A link that signs in."""
    return f"{relay.url}/#{urlencode({'token': relay.admin_token, **place})}"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def figure(page, name):
    return page.locator(f'#figures [data-key="{name}"] dd')


def rows(page):
    return page.locator("#messages tr[data-key]")


async def polls(page, count=2):
    """Wait until the page has had so many more looks at the relay."""
    for _ in range(count):
        await page.wait_for_event("response", lambda each: each.url.endswith("/api/flows"))


@asynccontextmanager
async def stalled(page, pattern):
    """These requests do not reach the relay until the block ends. Gives a list of them."""
    over, caught = asyncio.Event(), []

    async def hold(route):
        if not over.is_set():
            caught.append(route.request)
        await over.wait()
        await route.continue_()

    await page.route(pattern, hold)
    try:
        yield caught
    finally:
        over.set()
