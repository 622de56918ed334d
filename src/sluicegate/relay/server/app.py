"""The relay: its parts wired together, its listeners, and its signals."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from ... import StoreUnavailable
from ..._db.faults import StoreDamaged
from ...clock import Clock
from ..api import bodies
from ..api.admin import Admin, dashboard_link
from ..api.intake import IntakeApi
from ..api.permits import Permits
from ..api.problems import problem, problems
from ..config import Address, Config, ConfigError, load_config
from ..insulation import descriptors
from ..intake.accept import Intake
from ..intake.group_commit import GroupCommit
from ..queue import Queue, open_queue
from ..refusal import Refusal
from . import event_loop, logs
from .admin_token import admin_token
from .listener import Listener
from .supervisor import Supervisor

log = logging.getLogger("sluicegate.relay")


class Relay:
    """`url`, `admin_url` and `admin_token` are there once it has started."""

    def __init__(self, config: Config, clock: Clock | None = None) -> None:
        self.config = config
        self.url = self.admin_url = self.admin_token = ""
        self.buffers = bodies.Buffers()
        self._clock = clock
        self._tls = config.tls.context() if config.tls else None
        self._undo = AsyncExitStack()
        self._listeners: list[Listener] = []
        self._requests = 0
        self._stopping = False

    @property
    def link(self) -> str:
        """The dashboard's address. It holds the admin token, so it must not be logged."""
        return dashboard_link(self.admin_url, self.admin_token)

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException:
            await self._undo.aclose()
            raise

    async def stop(self) -> None:
        """Take nothing more in, and finish what is in flight, for at most `shutdown_timeout`."""
        await self._undo.aclose()

    async def refresh(self) -> None:
        """Follow a change in the store at once. A running relay notices within a second anyway."""
        with suppress(StoreUnavailable):
            await self._supervisor.refresh()

    async def reload(self) -> bool:
        """Read the flow file again. If it is wrong, log why, keep the old one and return False."""
        try:
            config = await asyncio.to_thread(load_config, self.config.path)
            _check_reloadable(self.config, config)
            token = admin_token(config)
            if self._tls and config.tls:
                self._tls.load_cert_chain(config.tls.cert, config.tls.key, password="")
            await self._supervisor.load(config)
        except (ConfigError, StoreUnavailable) as error:
            for fault in str(error).splitlines():
                log.error("The flow file was not reloaded. %s", fault)
            return False
        except Exception:
            log.exception("The flow file was not reloaded.")
            return False
        self.config, self.admin_token = config, token
        log.info("Reloaded the flow file.")
        return True

    async def _start(self) -> None:
        config, undo = self.config, self._undo
        self.admin_token = admin_token(config)
        store = config.store.get_secret_value()
        queue, bulk_queue = await self._open_queue(store), await self._open_queue(store)
        self._supervisor = supervisor = Supervisor(config, queue, self._clock)
        undo.push_async_callback(supervisor.close)

        intake = Intake(queue, GroupCommit(queue, supervisor.store, bulk_queue, supervisor.queued))
        descriptors = supervisor.places.descriptors
        posts = IntakeApi(supervisor.flows, intake, self.buffers, descriptors, supervisor.refusals)
        self._permits = permits = Permits(supervisor.budgets, self.buffers)
        admin = Admin(
            lambda: self.config,
            token=lambda: self.admin_token,
            changed=self.refresh,
            clock=self._clock,
        )
        undo.push_async_callback(admin.close)

        app = self._application()
        app.router.add_post("/flows/{name}", posts.post)
        app.router.add_get("/flows/{name}", posts.get)
        app.router.add_post("/budgets/{name}/permits", permits.take)
        app.router.add_post("/budgets/{name}/permits/{id}", permits.report)
        admin_app = self._application() if config.admin_listen else app
        admin.mount(admin_app)

        # A relay that cannot have its addresses must not install or uninstall anything.
        self.url = self.admin_url = await self._bind(app, config.listen)
        if config.admin_listen:
            self.admin_url = await self._bind(admin_app, config.admin_listen)
        undo.push_async_callback(self._drain)
        await supervisor.start()
        for listener in self._listeners:
            listener.start()
        log.info("Listening.", extra={"url": self.url, "flows": len(config.flows)})

    async def _open_queue(self, store: str) -> Queue:
        queue = await asyncio.to_thread(open_queue, store, self._clock)
        self._undo.push_async_callback(asyncio.to_thread, queue.close)
        return queue

    def _application(self) -> web.Application:
        @web.middleware
        async def count(request: web.Request, handler: Handler) -> web.StreamResponse:
            if self._stopping:
                response = problem(Refusal(503, "The relay is stopping. Try again.", 1))
                response.force_close()
                return response
            self._requests += 1
            try:
                return await problems(request, handler)
            finally:
                self._requests -= 1

        @web.middleware
        async def note_damage(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                return await handler(request)
            except StoreDamaged as damage:
                self._supervisor.store.note(damage)
                raise

        app = web.Application(middlewares=[count, note_damage])
        app.router.add_get("/healthz", self._health)
        return app

    async def _bind(self, app: web.Application, address: Address) -> str:
        runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=bodies.STALL_SECONDS,  # also the time for a request's headers
            shutdown_timeout=0.5,
        )
        await runner.setup()
        self._undo.push_async_callback(runner.cleanup)
        assert runner.server
        listener = Listener(runner.server, self._tls, self._supervisor.places.descriptors)
        self._undo.callback(listener.close)
        self._listeners.append(listener)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        bound = Address(host, await listener.bind(address))
        return f"{'https' if self._tls else 'http'}://{bound}"

    async def _health(self, request: web.Request) -> web.Response:
        if not self._supervisor.healthy:
            raise StoreUnavailable
        return web.json_response({"status": "ok"})

    async def _drain(self) -> None:
        self._stopping = True
        for listener in self._listeners:
            listener.close()
        seconds = self.config.shutdown_timeout.total_seconds()
        deliveries = asyncio.create_task(self._supervisor.drain(seconds))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._requests:
                    self._permits.stop_waiting()
                    await asyncio.sleep(0.01)
        await deliveries


def _check_reloadable(old: Config, new: Config) -> None:
    fixed = ("listen", "admin_listen", "store", "log_format")
    changed = [key for key in fixed if getattr(old, key) != getattr(new, key)]
    if (old.tls is None) != (new.tls is None):
        changed.append("tls")
    if changed:
        raise ConfigError(
            *(f"{key}: cannot change in a running relay. Restart it." for key in changed)
        )


def serve(path: str | Path, on_ready: Callable[[Relay], object] | None = None) -> None:
    """Run a relay until SIGTERM or SIGINT. SIGHUP reloads the flow file."""
    config = load_config(path)
    logs.configure(config.log_format)
    descriptors.raise_limit()
    with asyncio.Runner(loop_factory=event_loop.new_loop) as runner:
        runner.run(_serve(Relay(config), on_ready))


async def _serve(relay: Relay, on_ready: Callable[[Relay], object] | None) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    await relay.start()
    try:
        # Neither a collection nor a thread that is storing a large split may hold up deliveries.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        sys.setswitchinterval(0.001)
        if on_ready:
            on_ready(relay)
        while await signals.get() == signal.SIGHUP:
            await relay.reload()
        log.info("Stopping, once what is in flight has ended.")
    finally:
        await relay.stop()
