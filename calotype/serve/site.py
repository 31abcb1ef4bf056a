"""The whole HTTP application, for whichever server carries it."""

import asyncio

from calotype.serve.app import make_app
from calotype.serve.connections import Connections
from calotype.serve.metrics import Metrics
from calotype.serve.middleware import Middleware
from calotype.serve.options import HttpOptions
from calotype.serve.service import Service
from calotype.serve.store import Store
from calotype.serve.videos import Videos

_POLL_SECONDS = 0.05
_LAST_RECORD_SECONDS = 5


class Site:
    """Made inside the event loop that runs it. `asgi` answers the requests."""

    def __init__(self, service: Service, options: HttpOptions, store: Store, connections: Connections) -> None:
        self._store = store
        metrics = Metrics(service, store)
        app = make_app(service, options, store, metrics)
        self._videos: Videos = app.state.videos
        self.asgi = Middleware(app, options, metrics, connections)
        self._sweeping = asyncio.create_task(store.sweep())

    async def deliver(self) -> None:
        """Return when the callers have what the engine made for them."""
        while self.asgi.open_jobs:
            await asyncio.sleep(_POLL_SECONDS)
        await self._videos.until_stored()
        await self._store.until_fetched()

    async def close(self) -> None:
        """After the engine has closed, which fails the videos that were left. Their records should say so."""
        self._sweeping.cancel()
        await asyncio.wait([asyncio.create_task(self._videos.until_stored())], timeout=_LAST_RECORD_SECONDS)
