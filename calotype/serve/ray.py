"""A Ray Serve application with one engine in each replica. It needs `calotype[ray]`; see docs/deployment.md."""

import logging
from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from calotype.cli.serve import Settings, settings_from
from calotype.config import DiffusionConfig
from calotype.errors import EngineDeadError, InvalidRequestError
from calotype.serve.connections import Connections
from calotype.serve.options import HttpOptions
from calotype.serve.service import Service
from calotype.serve.site import Site
from calotype.serve.store import Store

__all__ = ["application"]

_SET_BY_RAY = ("host", "port", "stall_seconds", "max_connections")
_CLOSING_SECONDS = 30


def application(arguments: Mapping[str, Any]) -> serve.Application:
    """`arguments` has the keys of a `--config` file, or names one as `config`.

    Under `deployment` it may have options of Ray's, such as `num_replicas` or `autoscaling_config`.
    """
    keys = dict(arguments)
    chosen = dict(keys.pop("deployment", {}))
    settings = settings_from(keys)
    config = DiffusionConfig.from_options(settings.model, **settings.engine)
    _check(config, settings.http)
    resources = {
        "num_gpus": 0 if config.device == "cpu" else config.world_size,
        "num_cpus": config.world_size * (config.num_threads or 1),
    }
    options = {
        "name": "Calotype",
        "max_ongoing_requests": config.max_queue_size,  # so that it is the engine's scheduler that orders them
        "graceful_shutdown_timeout_s": settings.drain_seconds + _CLOSING_SECONDS,
        "ray_actor_options": resources | chosen.pop("ray_actor_options", {}),
    }
    # A replica reads the keys again, so that an API key in its own environment counts too.
    keys = {name: value for name, value in keys.items() if name.replace("-", "_") != "api_key"}
    replica = serve.deployment(serve.ingress()(_Replica), **options | chosen)
    return replica.bind(keys | {"api_key": settings.http.api_key})


def _check(config: DiffusionConfig, http: HttpOptions) -> None:
    if http.store_dir is None:
        raise InvalidRequestError("store_dir is missing; give a folder that all replicas share")
    for name in _SET_BY_RAY:
        if getattr(http, name) != getattr(HttpOptions, name):
            raise InvalidRequestError(f"leave out {name}: it is Ray's proxy that takes the connections")
    if config.socket_path is not None:
        raise InvalidRequestError("leave out socket_path: replicas on one host cannot share it")
    if ":" in config.device:
        raise InvalidRequestError(f"device cannot be {config.device!r}: Ray chooses each replica's GPUs")


class _Replica:
    """Ray sends it requests once the constructor has returned, and replaces it if `check_health` raises."""

    async def __init__(self, keys: Mapping[str, Any]) -> None:  # type: ignore[misc]
        self._site: Site | None = None
        self._settings: Settings = settings_from(keys)
        logging.getLogger("calotype").setLevel(self._settings.log_level.upper())
        logging.basicConfig(format="%(asctime)s %(levelname)s server: %(message)s")
        http = self._settings.http
        store = Store(http)
        self._service = Service(self._settings.model, self._settings.engine, http.loras.values())
        self._site = Site(self._service, http, store, Connections(http.max_connections, http.stall_seconds))
        await self._service.until_loaded()
        await self.check_health()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        site = self._site
        assert site is not None

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_without_id(message: Message) -> None:  # the proxy adds the same header
                if message["type"] == "http.response.start":
                    del MutableHeaders(scope=message)["x-request-id"]
                await send(message)

            if scope["type"] == "http":
                await site.asgi(scope, receive, send_without_id)

        return answer

    async def check_health(self) -> None:
        state, _ = await self._service.look()
        if not self._service.is_live(state):
            raise EngineDeadError(self._service.failure or f"the engine is {state}")

    async def __del__(self) -> None:
        """Ray has waited for the open requests. Videos may still be running."""
        if self._site is not None:
            await self._service.stop(self._site, self._settings.drain_seconds)
