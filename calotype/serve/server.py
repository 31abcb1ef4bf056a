"""Runs the HTTP application under uvicorn, in the service's event loop."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import Callable, Generator

import uvicorn

from calotype.errors import InvalidRequestError
from calotype.ipc.process import descriptor_limit
from calotype.logs import Throttle, get_logger
from calotype.serve.connections import Connection, Connections
from calotype.serve.options import HttpOptions
from calotype.serve.service import Service
from calotype.serve.site import Site
from calotype.serve.store import Store

logger = get_logger(__name__)

_BACKLOG = 2048
_LAST_WORDS_SECONDS = 5


class HttpServer:
    """Takes its port at once, so that a busy one is an error before any model loads."""

    def __init__(self, options: HttpOptions) -> None:
        self._options = options
        self._store = Store(options)
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        try:
            self._listener = socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
        except (OSError, OverflowError) as error:
            raise InvalidRequestError(f"cannot listen on {options.host} port {options.port}: {error}") from error
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
        self._listener.setblocking(False)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if family is socket.AF_INET6 else f"http://{host}:{port}"
        if options.api_key is None and not ipaddress.ip_address(host).is_loopback:
            logger.warning("there is no API key, so anyone who reaches %s can use the model", self.url)

    def start(self, service: Service) -> None:
        options = self._options
        # The other half of the descriptors is for uploads and their pictures.
        connections = Connections(min(options.max_connections, descriptor_limit() // 2), options.stall_seconds)
        self._site = Site(service, options, self._store, connections)
        for name in ("uvicorn.error", "asyncio"):  # they write a line for each malformed request or failed send
            logging.getLogger(name).addFilter(Throttle())
        config = uvicorn.Config(
            self._site.asgi,
            http="h11",  # httptools, which uvicorn would take if it is installed, does not bound the headers
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # the middleware logs, with ids and without the secret names of stored pictures
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        config.load()
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        self._accepting = asyncio.create_task(connections.accept(self._listener, self._server.make_protocol))
        self._sweeping = asyncio.create_task(connections.sweep())

    async def deliver(self) -> None:
        await self._site.deliver()

    async def close(self) -> None:
        await self._site.close()
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        self._server.should_exit = True
        await self._serving
        self._sweeping.cancel()


class _Server(uvicorn.Server):
    def make_protocol(self, connection: Connection) -> asyncio.Protocol:
        """Each request on it finds `connection` in its scope's state."""
        protocol: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        return protocol(config=self.config, server_state=self.server_state, app_state={"connection": connection})

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # uvicorn would stop listening at the first signal, and /health must answer while the engine drains
