"""What one might build in place of the relay. Each program runs in a process of its own."""

import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web
from huey import SqliteHuey

HUEY_WORKERS = 4


def serve(listener, post, context=None):
    app = web.Application()
    app.router.add_post("/", post)
    if context:
        app.cleanup_ctx.append(context)
    web.run_app(app, sock=listener, access_log=None, print=None)


def forwarder(destination, listener):
    """Stores nothing and limits nothing: it answers once the destination has."""
    session = None

    async def with_session(app):
        nonlocal session
        async with aiohttp.ClientSession() as session:
            yield

    async def post(request):
        async with session.post(destination, data=await request.read()) as response:
            response.raise_for_status()
        return web.Response(status=202)

    serve(listener, post, with_session)


def reverse_proxy(upstream, listener):
    """Passes on the method, path, headers and body, and limits nothing."""
    session = None

    async def with_session(app):
        nonlocal session
        connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, cookie_jar=jar) as session:
            yield

    async def call(request):
        headers, url = request.headers.copy(), upstream + request.raw_path
        del headers["Host"]
        body = await request.read()
        async with session.request(request.method, url, headers=headers, data=body) as reply:
            return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

    serve(listener, call, with_session)


def huey_task(destination):
    huey = SqliteHuey(filename="huey.db", fsync=True, results=False, timeout=60)
    url, thread = urlsplit(destination), threading.local()

    @huey.task()
    def deliver(body):
        # A kept connection of the standard library's: several times cheaper than requests.
        if not hasattr(thread, "connection"):
            thread.connection = HTTPConnection(url.netloc)
        thread.connection.request("POST", url.path, body)
        thread.connection.getresponse().read()

    return deliver


def huey_intake(destination, listener):
    deliver = huey_task(destination)

    async def post(request):
        deliver(await request.read())
        return web.Response(status=202)

    serve(listener, post)


def huey_consumer(destination, listener):
    # It polls, and must not have backed off by the time that its turn comes.
    options = {"initial_delay": 0.05, "max_delay": 0.05, "periodic": False}
    huey_task(destination).huey.create_consumer(workers=HUEY_WORKERS, **options).run()


@contextmanager
def running(programs, destination, folder):
    """Yields the URL that takes messages in, and the ids of the processes."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        pids, descriptor = [], listener.fileno()
        for program in programs:
            command = [sys.executable, __file__, program.__name__, destination, str(descriptor)]
            process = subprocess.Popen(command, cwd=folder, pass_fds=[descriptor])
            stack.enter_context(process)
            stack.callback(process.kill)
            pids.append(process.pid)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/", pids


if __name__ == "__main__":
    program, destination, descriptor = sys.argv[1:]
    globals()[program](destination, socket.socket(fileno=int(descriptor)))
