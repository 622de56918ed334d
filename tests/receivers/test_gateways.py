"""Real nginx and HAProxy as judges. Every other request takes longer to reach them."""

import asyncio
import itertools

import aiohttp
import pytest

from sluicegate import Throttle
from sluicegate.clients.aiohttp import ThrottleMiddleware
from tests.support.gateways import haproxy, limit_req
from tests.support.receiver import Receiver

pytestmark = pytest.mark.slow

CALLS = 24
# Each call is held until its reply, however busy the machine is.
AMPLE = 30


async def statuses(gateway, limit, margin, calls=CALLS, delay=0.04):
    delays = itertools.cycle([delay, 0])

    async def judge(request):
        await asyncio.sleep(next(delays))
        return gateway.answer(request.at)[0]

    async def call():
        async with session.get(receiver.url) as reply:
            return reply.status

    middleware = ThrottleMiddleware(Throttle(limit, margin=margin), resends=0)
    with Receiver(judge) as receiver:
        async with aiohttp.ClientSession(middlewares=[middleware]) as session:
            return await asyncio.gather(*(call() for _ in range(calls)))


@pytest.mark.parametrize(("rate", "burst"), [(30, 1), (30, 2), (7, 15)])
async def test_nginx_accepts_its_own_rule(rate, burst):
    with limit_req(rate, burst) as nginx:
        assert await statuses(nginx, f"{rate}/s bucket {burst}", AMPLE) == [200] * CALLS


async def test_nginx_refuses_its_own_rule_if_calls_are_counted_as_they_leave():
    with limit_req(1, 1) as nginx:
        assert 429 in await statuses(nginx, "1/s bucket 1", margin=0, calls=2, delay=1)


async def test_haproxy_accepts_calls_that_are_evenly_spaced():
    with haproxy(12) as gateway:
        assert await statuses(gateway, "10/s bucket 2", AMPLE) == [200] * CALLS
