"""Flows that hang leave connections for senders and for the other flows."""

import asyncio
import io
import resource
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from sluicegate.relay.config import parse_config
from sluicegate.relay.insulation import descriptors, rations
from sluicegate.relay.insulation.rations import Ration, Rations
from sluicegate.relay.server import event_loop
from tests.support.receiver import HANG, Receiver
from tests.support.relay import LINES, PATIENCE, LocalRelay, RelayProcess, flow, until
from tests.support.smtp import SmtpServer


def ulimit(*options):
    return ["sh", "-c", f'ulimit {" ".join(options)} && exec "$@"', "sh"]


@pytest.fixture
def room(monkeypatch):
    """Sets how many descriptors the deliveries have."""

    def set_room(count):
        def divide(self, concurrency, delivering):
            self.for_deliveries = count

        monkeypatch.setattr(descriptors.Descriptors, "divide", divide)

    return set_room


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1024, 256])
def test_twelve_flows_that_hang_stop_neither_senders_nor_another_flow(tmp_path, receiver, limit):
    with Receiver(HANG) as hanging:
        more, timeout = LINES + "concurrency = 100", 'timeout = "90s"\n'
        text = "".join(flow(f"f{n}", hanging.url, more=more) + timeout for n in range(12))
        text += flow("healthy", receiver.url, more=LINES)
        with RelayProcess(tmp_path, text, prefix=ulimit(f"-n {limit}")) as relay:
            for n in range(12):
                assert relay.post(f"f{n}", "x\n" * 100).status == 202
            hanging.wait_for(limit // 8)
            relay.session.close()
            assert relay.request("GET", "/healthz").status == 200
            admin = {"Authorization": f"Bearer {relay.admin_token}"}
            assert relay.request("GET", "/api/flows/healthy", headers=admin).status == 200
            relay.post("healthy", "x\n" * 200)
            relay.wait_for("healthy", delivered=200)
            assert len(hanging.received) < limit // 2
            assert "open files" not in relay.log


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Linux only")
def test_the_soft_limit_on_open_files_is_raised_to_the_hard_one(tmp_path, receiver):
    with RelayProcess(tmp_path, flow("f", receiver.url), prefix=ulimit("-Sn 200")) as relay:
        soft, hard = resource.prlimit(relay.process.pid, resource.RLIMIT_NOFILE)
        assert soft == hard > 200


class Crowd:
    """Flows whose deliveries hold their rations until told, on a clock that stands still."""

    def __init__(self, count, monkeypatch):
        self.now, self.holding, self.tasks = 0.0, {}, []
        monkeypatch.setattr(rations, "time", SimpleNamespace(monotonic=lambda: self.now))
        table = parse_config(flow("f", "http://127.0.0.1:9/")).flows["f"]
        self.rations = Rations()
        self.rations.set_flows(dict.fromkeys([*range(count), "healthy"], table))

    def held(self, name):
        return sum(holder == name for holder in self.holding.values())

    async def ask(self, *names):
        async def deliver(name):
            async with Ration(self.rations.share(name)):
                self.holding[end := asyncio.Event()] = name
                await end.wait()

        self.tasks += [asyncio.create_task(deliver(name)) for name in names]
        await self.settle()

    async def end(self, chosen):
        for end in [end for end, name in self.holding.items() if chosen(name)]:
            del self.holding[end]
            end.set()
        await self.settle()

    async def advance(self, seconds):
        self.now += seconds
        if timer := self.rations._timer:
            timer.cancel()
            self.rations._due()
        await self.settle()

    async def settle(self):
        for _ in range(5):
            await asyncio.sleep(0)


@pytest.fixture
async def crowd(room, monkeypatch):
    room(500)  # for 400 rations
    yield (crowd := Crowd(1000, monkeypatch))
    for task in crowd.tasks:
        task.cancel()
    await asyncio.gather(*crowd.tasks, return_exceptions=True)
    assert not crowd.rations._used.total() and not crowd.rations._waiting


@pytest.mark.parametrize("after", [0, 10, 29])
async def test_a_thousand_flows_that_hang_leave_rations_for_a_healthy_one(crowd, after):
    await crowd.ask(*range(1000))
    for _ in range(2 * after):
        await crowd.advance(0.5)
    await crowd.ask("healthy")
    await crowd.advance(0.5)
    assert crowd.held("healthy") == 1

    await crowd.end(lambda name: name == "healthy")
    assert crowd.rations.share("healthy").most_in_flight() == 32
    await crowd.ask(*["healthy"] * 32)
    assert crowd.held("healthy") == 32
    assert len(crowd.holding) <= 400


async def test_flows_that_hang_all_get_their_turn_and_one_trial_at_most(crowd):
    await crowd.ask(*range(1000))
    served = set()
    for _ in range(5):
        served.update(timed_out := list(crowd.holding.values()))
        await crowd.advance(30)
        await crowd.end(timed_out.__contains__)
        await crowd.ask(*timed_out)
    assert len(served) == 1000
    assert len(crowd.holding) == 200


async def test_an_untried_flow_starts_few_deliveries_when_rations_are_scarce(crowd):
    assert crowd.rations.share(0).most_in_flight() == 1


@pytest.mark.parametrize("kind", ["http", "email"])
@pytest.mark.slow
async def test_idle_connections_make_way_for_other_flows(tmp_path, room, kind):
    room(5)
    with Receiver() if kind == "http" else SmtpServer() as server:
        table = f'http.url = "{server.url}"'
        if kind == "email":
            table = (
                f'email = {{ server = "{server.url}", from = "a@a.example", to = "b@a.example" }}'
            )
        text = "".join(f'[flows.f{n}]\nlimit = "9/s"\n{table}\n' for n in range(20))
        async with LocalRelay(tmp_path, text) as relay:
            for n in range(20):
                await relay.post(f"f{n}", "x")
                await relay.settled(f"f{n}", delivered=1)
            assert 0 < connections_to(server.port) <= 5


def connections_to(port):
    return sum(
        bool(each.raddr) and each.raddr.port == port for each in psutil.Process().net_connections()
    )


@contextmanager
def deaf():
    """A port that takes connections, and reads nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


async def test_a_delivery_that_times_out_unread_gives_up_its_descriptor(tmp_path):
    with deaf() as port:
        text = flow("f", f"http://127.0.0.1:{port}", more="max_attempts = 1") + 'timeout = "0.3s"'
        async with LocalRelay(tmp_path, text) as relay:
            await relay.post("f", io.BytesIO(b"x" * 16 * 2**20))
            await relay.settled("f", dead=1)
            await until(lambda: not connections_to(port), 5)


async def test_further_addresses_of_a_silent_host_are_tried_only_while_there_is_room(crowd):
    with ExitStack() as sockets:
        async with Ration(crowd.rations.share(0)):
            for _ in range(101):
                last = sockets.enter_context(Ration.current().open_socket())
            with pytest.raises(OSError, match="Too many open files"):
                Ration.current().open_socket()
            last.close()
            Ration.current().open_socket().close()


async def test_one_flows_requests_leave_connections_for_the_others(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(descriptors.Descriptors, "for_senders", 12)
    text = flow("rushed", receiver.url) + flow("other", receiver.url)
    finish = asyncio.Event()

    async def slowly():
        yield b"x"
        await finish.wait()

    async with LocalRelay(tmp_path, text) as relay:
        posts = [asyncio.create_task(relay.post("rushed", slowly())) for _ in range(10)]
        await until(lambda: relay.relay.buffers.used == 10)
        refused = await relay.post("rushed", "x")
        assert (refused.status, refused.headers["Connection"]) == (503, "close")
        assert (await relay.post("other", "x")).status == 202
        finish.set()
        assert {answer.status for answer in await asyncio.gather(*posts)} == {202}


def test_name_look_ups_that_hang_hold_up_no_other(monkeypatch):
    answered = threading.Event()

    def look_up(host, port):
        return host if host == "quick" else answered.wait(PATIENCE)

    async def main():
        loop = asyncio.get_running_loop()
        hanging = [asyncio.create_task(loop.getaddrinfo("slow", 1)) for _ in range(50)]
        await asyncio.sleep(0)
        assert await loop.getaddrinfo("quick", 1) == "quick"
        await asyncio.to_thread(answered.set)
        assert all(await asyncio.gather(*hanging))

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with asyncio.Runner(loop_factory=event_loop.new_loop) as runner:
        runner.run(main())
