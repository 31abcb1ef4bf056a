"""The client for event loops."""

import asyncio
import functools
from collections.abc import Generator, Sequence
from typing import Any, Self, overload

from calotype.client.base import BaseClient, OnPhase, Prompts, StrPath, aborting_on_error, naming_prompt
from calotype.client.job import AsyncJob
from calotype.client.result import Result
from calotype.client.updates import OutgoingUpdate, WeightSource
from calotype.ipc.threads import ThreadsBySize


class AsyncClient(BaseClient):
    """`Client` with coroutines. It returns while the model loads; `async with`, `await` or any call waits for that."""

    @classmethod
    def connect(cls, address: StrPath, *, timeout: float = 10, on_phase: OnPhase | None = None) -> Self:
        return cls._join(address, timeout, on_phase)

    @functools.cached_property
    def _decoding_threads(self) -> ThreadsBySize:
        return ThreadsBySize("calotype-decode")

    async def _until_ready(self) -> Self:
        if not self._connection.ready.done():
            await asyncio.wrap_future(self._connection.ready)
        self._connection.ready.result()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._until_ready().__await__()

    @overload
    async def generate(self, prompt: str | None = None, **arguments: Any) -> Result: ...

    @overload
    async def generate(self, prompt: Sequence[str], **arguments: Any) -> list[Result]: ...

    async def generate(self, prompt: Prompts = None, **arguments: Any) -> Result | list[Result]:
        many = isinstance(prompt, list | tuple)
        jobs = await self._start(prompt if many else [prompt], arguments, events=False)
        with aborting_on_error(jobs):
            results = [await job.result() for job in jobs]
        return results if many else results[0]

    async def submit(self, prompt: str | None = None, **arguments: Any) -> AsyncJob:
        return (await self._start([prompt], arguments, events=True))[0]

    async def _start(self, prompts: Any, arguments: dict[str, Any], *, events: bool) -> list[AsyncJob]:
        await self
        submits, bulky = await asyncio.to_thread(self._prepare, prompts, arguments, events=events)  # it reads files
        if bulky:
            await self._decoding_threads.run(bulky.nbytes, functools.partial(self._attach_inputs, submits, bulky))
        jobs: list[AsyncJob] = []
        with aborting_on_error(jobs):
            for index, accepted in enumerate([self._send(submit, AsyncJob, jobs) for submit in submits]):
                with naming_prompt(index, len(submits)):
                    await asyncio.wrap_future(accepted)
        return jobs

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        unique_reply_rank: int | None = None,
    ) -> Any:
        await self
        return await asyncio.wrap_future(self._rpc(method, timeout, args, kwargs, unique_reply_rank))

    async def update_weights(self, source: WeightSource, component: str = "transformer") -> int:
        await self
        with await asyncio.to_thread(OutgoingUpdate, self._connection, source, component) as update:
            await asyncio.to_thread(update.write, await asyncio.wrap_future(update.begin()))
            version = asyncio.wrap_future(update.commit())
            try:
                return await asyncio.shield(version)
            finally:
                if update.lends_tensors:
                    await asyncio.wait([version])

    async def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        await self._control("start_profile" if is_start else "stop_profile", profile_prefix)

    async def stats(self) -> dict[str, Any]:
        return await self._control("stats")

    async def sleep(self) -> None:
        await self._control("sleep")

    async def wake_up(self) -> None:
        await self._control("wake_up")

    async def drain(self) -> None:
        await self._control("drain")

    async def wait_closed(self) -> str:
        return await asyncio.wrap_future(self._connection.ended)

    async def _control(self, action: str, argument: str | None = None) -> Any:
        await self
        return await asyncio.wrap_future(self._connection.control(action, argument))

    async def close(self) -> None:
        self._connection.close(wait=False)
        await asyncio.wrap_future(self._connection.ended)

    async def __aenter__(self) -> Self:
        try:
            return await self
        except BaseException:
            await self.close()
            raise

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
