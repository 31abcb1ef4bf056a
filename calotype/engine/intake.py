"""What happens to a request on its caller's thread, before the core sees it."""

import dataclasses

from calotype.errors import InvalidRequestError
from calotype.handle import TensorHandle
from calotype.inputs.planner import Planner
from calotype.ipc import memfd, messages, tensors
from calotype.request import DiffusionRequest, Inputs


def plan_request(planner: Planner, request: DiffusionRequest) -> DiffusionRequest:
    """A checked copy of `request` that has its defaults and its plan, and owns its inputs."""
    inputs: Inputs = {}
    try:
        for name, value in request.inputs.items():
            inputs[name] = list(map(_hold, value)) if isinstance(value, list) else _hold(value)
        planned = planner.plan(dataclasses.replace(request, inputs=inputs), tensors.read_array)
        messages.round_trip(planned)  # what a worker would refuse must fail here, where it costs nobody else
    except InvalidRequestError:
        raise
    except (OSError, ValueError, TypeError, OverflowError) as error:
        raise InvalidRequestError(f"the request cannot be read: {error}") from error
    return planned


def _hold(handle: TensorHandle) -> TensorHandle:
    """The engine holds host memory itself, so that a request can run again. GPU memory stays the caller's."""
    return handle if handle.cuda else memfd.adopt(handle)
