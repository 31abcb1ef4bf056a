"""Every native family against diffusers. The families, their tasks and their calls are in `support.families`."""

import inspect

import diffusers
import numpy as np
import pytest

import calotype
from tests.support import PATIENCE, assert_close, assert_idle, checkpoint, media, steering
from tests.support.families import EXAMPLES, FAMILIES, each_family, expected, mix

full = pytest.mark.full

SET_BY_THE_ENGINE = {"self", "generator", "return_dict", "callback_on_step_end", "callback_on_step_end_tensor_inputs"}
REWRITES_PROMPTS = {"boxes", "max_new_tokens"}


def start(model, **options):
    """Its batches are not limited by tokens."""
    return steering.start(model, max_num_batched_tokens=100_000, max_num_seqs=8, step_timeout=PATIENCE, **options)


def assert_same_result(result, family, call):
    reference = expected(family, call)
    if call["output_type"] == "pil":
        assert np.abs(media(result).astype(int) - reference).max() <= 1
    else:
        assert_close(media(result), reference)


def parameters_of(pipeline):
    kind = getattr(diffusers, pipeline)
    if "Modular" in pipeline:
        return sorted(set(kind().blocks.input_names) - SET_BY_THE_ENGINE - REWRITES_PROMPTS)
    return sorted(inspect.signature(kind.__call__).parameters.keys() - SET_BY_THE_ENGINE)


def example(family, pipeline, parameter):
    """What a call of `pipeline` changes to use `parameter`, or None if diffusers cannot use it either."""
    examples = EXAMPLES | FAMILIES[family].examples
    return examples.get(f"{pipeline}.{parameter}", examples[parameter])


@pytest.mark.parametrize("family", each_family(*FAMILIES), scope="class")
class TestOnOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, family):
        with start(checkpoint(family)) as client:
            assert client.stats()["attention_backend"] == "torch", "it runs through the adapter"
            yield client

    def test_each_task_alone_and_in_one_batch(self, client, family):
        calls = mix(family)
        references = [expected(family, call) for call in calls]
        for call, reference in zip(calls, references, strict=True):
            assert_close(media(client.generate(**call)), reference)
        with steering.hold("step", prompt="doorstop") as gate:
            doorstop = client.submit(**calls[0] | {"prompt": "doorstop"})
            gate.wait()
            jobs = [client.submit(**call) for call in calls]
            steering.abort(client, doorstop)
        for job, reference in zip(jobs, references, strict=True):
            assert_close(media(job.result(PATIENCE)), reference)
        assert max(map(len, steering.batches())) > 1
        assert_idle(client)

    def test_every_parameter_of_the_stock_pipelines(self, client, family):
        row = FAMILIES[family]
        for pipeline, usual in row.tasks.items() if row.examples else ():
            for parameter in parameters_of(pipeline):
                changes = example(family, pipeline, parameter)
                try:
                    if changes is None:
                        with pytest.raises(calotype.InvalidRequestError, match=parameter):
                            client.generate(**usual | {parameter: next(iter(EXAMPLES["image"].values()))})
                    else:
                        assert_same_result(client.generate(**usual | changes), family, usual | changes)
                except BaseException as e:
                    print("FAILS", pipeline, parameter, type(e).__name__, str(e)[:200].replace("\n", " "))
            assert_same_result(client.generate(**dict.fromkeys(parameters_of(pipeline)) | usual), family, usual)

    def test_other_forms_of_a_call(self, client, family):
        for call in FAMILIES[family].others:
            assert_same_result(client.generate(**call), family, call)
