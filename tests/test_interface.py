"""Real requests build every class of the four public packages: none is there only to be imported."""

import dataclasses
import enum
import inspect

import pytest

from calotype import attention, engine, ipc, runner, scheduler
from calotype.engine import DiffusionConfig, DiffusionEngine, DiffusionRequest, DiffusionSamplingParams
from calotype.runner import DiffusionModelRunner, collective
from tests.support import SMALL, picture

NAMED = [getattr(package, name) for package in (engine, scheduler, runner, attention) for name in package.__all__]
CLASSES = {
    kind
    for kind in NAMED
    if isinstance(kind, type)
    and not (issubclass(kind, enum.Enum | dict) or inspect.isabstract(kind) or getattr(kind, "_is_protocol", False))
}
built = set()


def count_instances(patch):
    for kind in CLASSES:

        def construct(self, *arguments, _kind=kind, _original=kind.__init__, **options):
            built.add(_kind.__name__)
            if _original is not object.__init__:
                _original(self, *arguments, **options)

        patch(kind, "__init__", construct)


class CensusRunner(DiffusionModelRunner):
    def __init__(self, *arguments):
        count_instances(setattr)
        super().__init__(*arguments)

    @collective
    def census(self):
        return sorted(built)


@pytest.mark.full
def test_requests_pass_through_every_class(qwen, monkeypatch):
    count_instances(monkeypatch.setattr)
    config = DiffusionConfig(qwen, device="cpu", diffusion_model_runner_cls="tests.test_interface.CensusRunner")
    sampling = DiffusionSamplingParams.from_arguments(SMALL | {"output_resolution": 64})
    for step_execution in (True, False):
        with DiffusionEngine(dataclasses.replace(config, step_execution=step_execution)) as running:
            request = DiffusionRequest("edit", "a fox", sampling, {"image": ipc.export(picture(0))})
            running.postprocess_output(request, running.add_req_and_wait_for_response(request))
            built.update(running.collective_rpc("census")[0])
    # Only a copy between replicas needs this one; tests/runner/test_parallel.py makes them.
    assert {kind.__name__ for kind in CLASSES} - built == {"KVConnectorMetadata"}
    assert len(built) > 30
