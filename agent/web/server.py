"""Runs the web application with uvicorn, in a thread of the node's process."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from agent.config import WebConfig
from agent.context import AppContext
from agent.network.dimse.storage_scp import make_listen_error
from agent.web.app import create_app
from cadcore.errors import InputError


@contextmanager
def run_web_server(
    context: AppContext, settings: WebConfig, heartbeat: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Serve the application until the context exits, and call `heartbeat` on each uvicorn tick."""

    async def send_heartbeat() -> None:
        heartbeat()

    config = uvicorn.Config(
        create_app(context, settings),
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.key,
        log_config=None,
        access_log=False,
        # The proxy is identified by the TCP peer's address, never by a forwarded header.
        proxy_headers=False,
        server_header=False,
        callback_notify=send_heartbeat,
        # A negative timeout calls back on every uvicorn tick, even after the clock was set back.
        timeout_notify=-(10**9),
        limit_concurrency=500,
        timeout_graceful_shutdown=2,
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"web.certificate or web.key cannot be loaded ({settings.certificate}, {settings.key}): {error}"
        ) from None
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise make_listen_error(error, settings.host, settings.port) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)
        listener.close()
