"""The system's own Firefox, driven over WebDriver BiDi. Playwright needs a build of its own."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from itertools import count

import aiohttp
import pytest

from tests.support.relay import PATIENCE, until

ENTER, ESCAPE = "\ue007", "\ue00c"
_OFFLINE = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'
_VISIBLE = """(css, text) => [...document.querySelectorAll(css)]
    .find((each) => each.checkVisibility() && each.textContent.includes(text))"""


class Firefox:
    """`faults` are what the page has logged or thrown."""

    def __init__(self, socket):
        self.faults = []
        self._socket = socket
        self._numbers = count(1)

    async def start(self):
        await self.send("session.new", capabilities={})
        await self.send("session.subscribe", events=["log.entryAdded"])
        self.tab = (await self.send("browsingContext.create", type="tab"))["context"]

    async def send(self, method, **params):
        await self._socket.send_json(
            {"id": next(self._numbers), "method": method, "params": params}
        )
        while (said := await self._socket.receive_json(timeout=PATIENCE))["type"] == "event":
            self.faults.append(said["params"]["text"])
        assert said["type"] == "success", said
        return said["result"]

    async def goto(self, url):
        await self.send("browsingContext.navigate", context=self.tab, url=url, wait="complete")

    async def wait_for(self, expression):
        """The first true value of this script."""
        target, value = {"context": self.tab}, {}
        try:
            async with asyncio.timeout(PATIENCE):
                while not (value.get("value") or value.get("sharedId")):
                    await asyncio.sleep(0.05)
                    done = await self.send(
                        "script.evaluate", expression=expression, target=target, awaitPromise=False
                    )
                    value = done["result"]
        except TimeoutError:
            pytest.fail(f"This never came to be: {expression}")
        return value

    async def sees(self, css, text=""):
        return await self.wait_for(f"({_VISIBLE})({json.dumps(css)}, {json.dumps(text)})")

    async def click(self, css, text="", times=1):
        found = await self.sees(f'{css}:not([aria-disabled="true"])', text)
        element = {"sharedId": found["sharedId"]}
        await self.send(
            "script.callFunction",
            functionDeclaration="(it) => it.scrollIntoView({ block: 'center' })",
            arguments=[element],
            target={"context": self.tab},
            awaitPromise=False,
        )
        origin = {"type": "element", "element": element}
        presses = [{"type": f"pointer{way}", "button": 0} for way in ("Down", "Up")] * times
        await self._act(
            "pointer", [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *presses]
        )

    async def type(self, text):
        await self._act(
            "key", [{"type": f"key{w}", "value": c} for c in text for w in ("Down", "Up")]
        )

    async def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        await self.send("input.performActions", context=self.tab, actions=[source])


@asynccontextmanager
async def firefox(folder):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on PATH. On Debian: apt-get install firefox-esr")
    (profile := folder / "firefox").mkdir()
    said = profile / "WebDriverBiDiServer.json"
    command = [
        program,
        "--headless",
        "--no-remote",
        "--profile",
        profile,
        "--remote-debugging-port=0",
    ]
    # It is to reach nothing but loopback, and leave nothing in the user's home.
    environment = os.environ | {"HOME": str(profile)}
    (profile / "user.js").write_text(_OFFLINE)
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            await until(lambda: said.exists() and said.read_text().rstrip().endswith("}"))
            url = "ws://{ws_host}:{ws_port}/session".format(**json.loads(said.read_text()))
            async with (
                aiohttp.ClientSession() as session,
                session.ws_connect(url, max_msg_size=0) as socket,
            ):
                await (browser := Firefox(socket)).start()
                yield browser
        finally:
            process.terminate()
