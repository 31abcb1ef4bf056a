"""The blocking client."""

from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Self, overload

from calotype.client.base import BaseClient, OnPhase, Prompts, StrPath, aborting_on_error, naming_prompt
from calotype.client.job import Job
from calotype.client.result import Result
from calotype.client.updates import OutgoingUpdate, WeightSource


class Client(BaseClient):
    """Starts an engine for `model` (a hub id, a folder, or "demo") and waits until it is ready.

    `options` are the fields of `DiffusionConfig`. `on_phase` is told, on another thread, what is being loaded.
    One client may be used from any number of threads.
    """

    def __init__(self, model: StrPath, *, on_phase: OnPhase | None = None, **options: Any) -> None:
        super().__init__(model, on_phase=on_phase, **options)
        self._until_ready()

    @classmethod
    def connect(cls, address: StrPath, *, timeout: float = 10, on_phase: OnPhase | None = None) -> Self:
        """Join a running engine, waiting for it if it is still loading. `timeout` is for its first answer."""
        return cls._join(address, timeout, on_phase)._until_ready()

    def _until_ready(self) -> Self:
        try:
            self._connection.ready.result()
        except BaseException:
            self.close()
            raise
        return self

    @overload
    def generate(self, prompt: str | None = None, **arguments: Any) -> Result: ...

    @overload
    def generate(self, prompt: Sequence[str], **arguments: Any) -> list[Result]: ...

    def generate(self, prompt: Prompts = None, **arguments: Any) -> Result | list[Result]:
        """Run the pipeline's own `arguments`, plus `seed`, `priority`, `lora` and `quality`, and wait.

        A list of prompts is submitted together and gives a list of results.
        """
        many = isinstance(prompt, list | tuple)
        jobs = self._start(prompt if many else [prompt], arguments, events=False)
        with aborting_on_error(jobs):
            results = [job.result() for job in jobs]
        return results if many else results[0]

    def submit(self, prompt: str | None = None, **arguments: Any) -> Job:
        """Like `generate`, but returns as soon as the request is checked and queued."""
        return self._start([prompt], arguments, events=True)[0]

    def _start(self, prompts: Any, arguments: dict[str, Any], *, events: bool) -> list[Job]:
        submits, bulky = self._prepare(prompts, arguments, events=events)
        if bulky:
            self._attach_inputs(submits, bulky)
        jobs: list[Job] = []
        with aborting_on_error(jobs):
            for index, accepted in enumerate([self._send(submit, Job, jobs) for submit in submits]):
                with naming_prompt(index, len(submits)):
                    accepted.result()
        return jobs

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        unique_reply_rank: int | None = None,
    ) -> Any:
        """Run a runner's `@collective` method on every worker. Returns their values, or `unique_reply_rank`'s."""
        return _wait(self._rpc(method, timeout, args, kwargs, unique_reply_rank))

    def update_weights(self, source: WeightSource, component: str = "transformer") -> int:
        """Replace some or all of a component's weights: with tensors by name, or from a file or folder.

        Requests that were accepted earlier finish first, with the old weights. Returns the new `weights_version`.
        """
        with OutgoingUpdate(self._connection, source, component) as update:
            update.write(_wait(update.begin()))
            version = update.commit()
            try:
                return version.result()
            finally:
                if update.lends_tensors:
                    futures.wait([version])

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        """Start or stop recording a trace on every worker."""
        _wait(self._connection.control("start_profile" if is_start else "stop_profile", profile_prefix))

    def stats(self) -> dict[str, Any]:
        return _wait(self._connection.control("stats"))

    def sleep(self) -> None:
        """Free the GPUs' memory until `wake_up`. Refused while requests are running."""
        _wait(self._connection.control("sleep"))

    def wake_up(self) -> None:
        _wait(self._connection.control("wake_up"))

    def drain(self) -> None:
        """Refuse all new requests for good, and wait for the running ones. Only for the client that started it."""
        _wait(self._connection.control("drain"))

    def wait_closed(self) -> str:
        """Wait until this client is closed or its engine has gone. Returns the cause."""
        return self._connection.ended.result()

    def close(self) -> None:
        """Fail unfinished jobs and, if this client started the engine, end it. Results stay valid."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _wait(future: Future[Any]) -> Any:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, a call that has not started never runs
