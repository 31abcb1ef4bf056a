"""Counts a pipeline's steps through its callback or, if it has none, through its progress bar."""

from collections.abc import Callable, Collection
from typing import Any

from tqdm import tqdm

from calotype.errors import InvalidRequestError
from calotype.models.adapter.source import Signature


class StepCounter:
    """The steps of a request that takes `calls` calls of the pipeline, each of about `expected` steps."""

    def __init__(self, on_step: Callable[[int, int], None], calls: int, expected: int) -> None:
        self.done = 0
        self._on_step = on_step
        self._calls = calls
        self._expected = expected

    def attach(self, pipeline: Any, signature: Signature) -> dict[str, Any]:
        """Take over the progress bar of a `pipeline` that serves one call. Returns the arguments to add to it."""

        def progress_bar(iterable: Collection[Any] | None = None, total: int | None = None) -> _Bar:
            bar = _Bar(iterable, total, None if signature.callback else self._step)
            if bar.total == 0:
                raise InvalidRequestError("no denoising step is left to run; raise strength or num_inference_steps")
            self._expected = int(bar.total or self._expected)  # strength, for one, shortens the schedule
            return bar

        def on_step_end(caller: Any, index: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            # This callback also fires for the inner steps of a second-order solver, which the bar leaves out.
            self._expected = getattr(caller, "num_timesteps", None) or self._expected
            self._step()
            return tensors

        pipeline.progress_bar = progress_bar
        if signature.callback == "callback_on_step_end":
            return {signature.callback: on_step_end}
        return {signature.callback: lambda *_, **__: self._step()} if signature.callback else {}

    def _step(self) -> None:
        self.done += 1
        self._on_step(self.done, max(self.done, self._calls * self._expected))


class _Bar(tqdm):
    """A bar that shows nothing."""

    def __init__(self, iterable: Collection[Any] | None, total: int | None, step: Callable[[], None] | None) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._step = step

    def __iter__(self) -> Any:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        if self._step is not None:
            self._step()
