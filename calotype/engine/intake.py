"""What happens to a request before the core sees it: its inputs are held, its LoRAs fetched, and it is planned."""

import asyncio
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future

from PIL import Image

from calotype.engine.budget import Amount, Budget, Reservation
from calotype.engine.downloads import Downloads
from calotype.errors import InvalidRequestError, refusing_on_shortage
from calotype.handle import TensorHandle
from calotype.inputs import lora_files
from calotype.inputs.planner import Planner, Reading
from calotype.ipc import memfd, messages, tensors
from calotype.request import DiffusionRequest, all_handles


class Intake:
    """Safe from any thread. A step that has been taken before costs nothing when it is taken again."""

    def __init__(self, planner: Planner, budget: Budget) -> None:
        self._planner = planner
        self._budget = budget
        self._downloads = Downloads(planner.config.download_timeout)
        self._lock = threading.Lock()
        # The requests of a list of prompts name the same inputs, which are held and shrunk once.
        self._held = weakref.WeakValueDictionary[Hashable, TensorHandle]()

    def close(self) -> None:
        self._downloads.close()

    # LoRAs.

    def fetch_loras(self, request: DiffusionRequest) -> DiffusionRequest:
        """`request` with paths in place of its hub ids."""
        with self._fetching(request) as downloads:
            paths = {name: future.result() for name, future in downloads.items()}
        return self._with_paths(request, paths)

    async def async_fetch_loras(self, request: DiffusionRequest) -> DiffusionRequest:
        with self._fetching(request) as downloads:
            paths = {name: await asyncio.wrap_future(future) for name, future in downloads.items()}
        return self._with_paths(request, paths)

    @contextlib.contextmanager
    def _fetching(self, request: DiffusionRequest) -> Iterator[dict[str, Future[str]]]:
        names = {entry.path for entry in self._lora_entries(request) if lora_files.is_on_hub(entry.path)}
        downloads = {name: self._downloads.fetch(name, request.client_id) for name in names}
        try:
            yield downloads
        finally:
            for future in downloads.values():
                future.cancel()

    def _lora_entries(self, request: DiffusionRequest) -> list[lora_files.LoRAEntry]:
        value = request.sampling_params.lora
        if value is None:
            return []
        value = self._planner.all_parameters()["lora"].check("lora", value)  # the model may take none
        return lora_files.parse_entries(value, self._planner.config.max_loras)

    def _with_paths(self, request: DiffusionRequest, paths: dict[str, str]) -> DiffusionRequest:
        if not paths:
            return request
        lora = [entry._asdict() | {"path": paths.get(entry.path, entry.path)} for entry in self._lora_entries(request)]
        return dataclasses.replace(request, sampling_params=dataclasses.replace(request.sampling_params, lora=lora))

    # Inputs.

    def hold_inputs(self, request: DiffusionRequest) -> DiffusionRequest:
        """`request` with host memory that the engine owns, so that it can run again. GPU memory stays the caller's."""
        held = self.hold(all_handles(request.inputs), request.client_id)
        return request.with_handles(lambda name, index, handle: held.get(handle, handle))

    def hold(self, handles: Iterable[TensorHandle], client: int | None) -> dict[TensorHandle, TensorHandle]:
        """The engine's own handle for each of those in host memory."""
        given = {handle: _identity(handle) for handle in handles if handle.cuda is None}
        with self._lock, _reading():
            held = {handle: own for handle, identity in given.items() if (own := self._held.get(identity))}
            new = given.keys() - held.keys()
            self._budget.check_inputs(client, Amount.of(new))
            for handle in new:
                held[handle] = self._held[given[handle]] = memfd.adopt(handle)
                self._budget.add_input(client, held[handle])
        return held

    def reserve_trajectory(self, planned: DiffusionRequest) -> Reservation | None:
        if not planned.plan.returns_trajectory:
            return None
        with self._lock:
            return self._budget.reserve_trajectory(planned.client_id, planned.plan.trajectory_bytes)

    def plan(self, request: DiffusionRequest) -> DiffusionRequest:
        """A planned copy of a request whose inputs are held. No picture of it is larger than the model reads it."""
        planned = plan_request(self._planner, request)
        readings = self._planner.picture_readings(planned)

        def shrink(name: str, index: int, handle: TensorHandle) -> TensorHandle:
            reading = readings.get((name, index))
            if reading is None or handle.kind != "picture":
                return handle
            height, width, _ = handle.shape
            if height * width <= reading.height * reading.width:
                return handle
            return self._shrunk(handle, reading, request.client_id)

        with _reading():
            return planned.with_handles(shrink)

    def _shrunk(self, handle: TensorHandle, reading: Reading, client: int | None) -> TensorHandle:
        """The very operations of the workers, which then find nothing left to do."""
        key = (_identity(handle), reading)
        if (small := self._held.get(key)) is None:
            picture = tensors.read(handle)
            if reading.mode == "RGB" and picture.mode != "RGB":  # an opaque alpha channel can be added afterwards
                picture = picture.convert("RGB")
            small = tensors.export(picture.resize((reading.width, reading.height), Image.Resampling.LANCZOS))
            self._budget.add_input(client, small)
            self._held[key] = small
        return small


def plan_request(planner: Planner, request: DiffusionRequest) -> DiffusionRequest:
    """A checked copy of `request` that has its defaults and its plan."""
    with _reading():
        planned = planner.plan(request, tensors.read_array)
        messages.round_trip(planned)  # what a worker would refuse must fail here, where it costs nobody else
    return planned


def _identity(handle: TensorHandle) -> Hashable:
    """Equal for every process's handle to the same memory."""
    assert handle.memfd is not None
    return handle.key, handle.memfd.inode


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        with refusing_on_shortage("the engine"):
            yield
    except InvalidRequestError:
        raise
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise InvalidRequestError(f"the request cannot be read: {error}") from error
