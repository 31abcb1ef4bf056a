"""`update_weights`, against stock diffusers with the same new weights."""

import asyncio
import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import calotype
from calotype import CalotypeError, EngineDeadError, InvalidRequestError, ipc
from calotype.client.updates import OutgoingUpdate
from calotype.ipc import weights
from calotype.weight_update import SentTensor
from tests.support import (
    LONG,
    PATIENCE,
    SMALL,
    assert_close,
    assert_idle,
    checkpoint,
    eventually,
    load_stock,
    media,
    oracle,
    picture,
    steering,
    stock,
)
from tests.support.checkpoints import example_call
from tests.support.families import first_call
from tests.support.files import in_makers_layout, saved, weights_of
from tests.support.loras import make_lora
from tests.support.quantising import psnr, quantise_by_hand, saved_as_gguf
from tests.support.rollouts import NOISY, assert_trajectory_matches, nudge, trained

full = pytest.mark.full

CALL = SMALL | {"prompt": "so long that whole pages of it are cached " * 4, "seed": 0}
EDIT = SMALL | {"prompt": "a fox", "seed": 1, "image": picture(1), "output_resolution": 160}
OUTPUT = "proj_out.weight"


def assert_gives(client, pipeline, call=CALL):
    result = client.generate(**call)
    assert_close(media(result), oracle(pipeline, **call))
    return result


def kill_worker(client, rank=0):
    restarts = client.stats()["restarts"]
    os.kill(client.stats()["worker_pids"][rank], signal.SIGKILL)
    eventually(lambda: client.stats()["restarts"] > restarts)


def engines_memory(client):
    """The bytes that the engine's shared memory really takes, by inode."""
    descriptors = Path(f"/proc/{client.stats()['engine_pid']}/fd").iterdir()
    statuses = [own.stat() for own in descriptors if "memfd:calotype" in os.readlink(own)]
    return {status.st_ino: status.st_blocks * 512 for status in statuses if status.st_size > 4096}


def begin_in_background(client, *arguments):
    """Returns once the update has been checked, and waits for the requests."""
    logged = len(steering.calls("checked"))
    future = ThreadPoolExecutor(1).submit(client.update_weights, *arguments)
    eventually(lambda: len(steering.calls("checked")) > logged, PATIENCE)
    client.collective_rpc("ping")
    return future


class TestOnOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, qwen):
        with steering.start(qwen) as client:
            yield client

    @pytest.fixture
    def client(self, engine, qwen):
        yield engine
        steering.reset()
        for component in ("transformer", "text_encoder"):
            engine.update_weights(qwen, component)
        assert_gives(engine, stock(qwen))
        assert engine.stats()["kept_weight_bytes"] == 0 and not engines_memory(engine)
        assert_idle(engine)

    def test_no_cached_page_or_encoding_of_the_old_weights_is_hit(self, client, qwen):
        pipeline = load_stock(qwen)
        version = client.stats()["weights_version"]
        for component, names in (("transformer", "attn.to_k"), ("text_encoder", None), ("transformer", None)):
            hits = client.stats()["prefix_hit_tokens"]
            before = [client.generate(**call) for call in (CALL, EDIT) * 2][:2]
            assert client.stats()["prefix_hit_tokens"] > hits
            version += 1
            assert client.update_weights(nudge(pipeline.components[component], version, names), component) == version
            for call, old in zip((CALL, EDIT), before, strict=True):
                result = assert_gives(client, pipeline, call)
                assert np.abs(result.images - old.images).max() > 0.01
                assert (old.weights_version, result.weights_version) == (version - 1, version)
        assert client.stats()["weights_version"] == version

    def test_every_form_of_a_source(self, client, qwen, tmp_path):
        pipeline, tensors = trained(qwen, 1)
        pipeline.transformer.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
        assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
        sources = [
            pipeline.transformer.named_parameters(),
            {name: np.asfortranarray(tensor.double()) for name, tensor in tensors.items()},
            {f"transformer.{name}": tensor for name, tensor in tensors.items()},
            saved(tensors, tmp_path / "new.safetensors"),
            tmp_path / "shards",
        ]
        for source in sources:
            client.update_weights(trained(qwen, 2)[1])
            client.update_weights(source)
            assert_gives(client, pipeline)

    def test_a_bad_source_changes_nothing(self, client, qwen, tmp_path):
        good = trained(qwen, 1)[1]
        (tmp_path / "cut.safetensors").write_bytes(b"cut short")
        refusals = {
            f"'proj_outt.weight', which the transformer lacks; did you mean '{OUTPUT}'": {
                "proj_outt.weight": good[OUTPUT]
            },
            f"has {OUTPUT} of shape (3,), where the transformer has": {OUTPUT: torch.zeros(3)},
            "integers": {OUTPUT: good[OUTPUT].int()},
            "these are the names of a LoRA": {"proj_out.lora_A.weight": torch.zeros(4, 8)},
            f"has {OUTPUT} twice": {f"model.{OUTPUT}": good[OUTPUT]},
            "has 'proj_out_weight', which": {"proj_out_weight": good[OUTPUT]},
            f"NaN in {OUTPUT}": {OUTPUT: good[OUTPUT].index_fill(1, torch.tensor(5), torch.nan)},
            "must be a whole, dense tensor": {OUTPUT: good[OUTPUT].to("meta")},
            "is of type complex64": {OUTPUT: good[OUTPUT].cfloat()},
            "each name must be a string": {5: good[OUTPUT]},
        }
        sources = {message: good | change for message, change in refusals.items()}
        sources |= {
            "source holds no tensors": {},
            "such as a model's state_dict()": stock(qwen).transformer,
            "need their names": stock(qwen).transformer.parameters(),
            "in the same memory": ((name, good[OUTPUT]) for name in (OUTPUT, "img_in.weight")),
            "No such file": tmp_path / "missing",
            "damaged or no safetensors file": tmp_path / "cut.safetensors",
            "which the transformer lacks": qwen / "vae",
        }
        version = client.stats()["weights_version"]
        for message, source in sources.items():
            with pytest.raises(InvalidRequestError, match=re.escape(message)):
                client.update_weights(source)
        with pytest.raises(InvalidRequestError, match="one of 'transformer', 'text_encoder', not 'vae'"):
            client.update_weights(qwen, "vae")
        with pytest.raises(InvalidRequestError, match="which the text_encoder lacks"):
            client.update_weights(good, "text_encoder")
        assert assert_gives(client, stock(qwen)).weights_version == version

    def test_the_engine_holds_one_copy_however_it_is_updated(self, client, qwen):
        tensors = trained(qwen, 1)[1]
        size = sum(tensor.nbytes for tensor in tensors.values())
        client.update_weights(tensors)
        (first,) = engines_memory(client)
        client.update_weights(tensors)
        assert list(engines_memory(client)) == [first]
        for part in ("blocks.0", "blocks.1", "attn", "mlp"):
            client.update_weights({name: tensor for name, tensor in tensors.items() if part in name})
            assert client.stats()["kept_weight_bytes"] == size
        assert size <= sum(engines_memory(client).values()) < 1.5 * size  # small tensors share their pages

    def test_a_restarted_worker_gets_every_update_even_asleep(self, client, qwen, tmp_path):
        pipeline = load_stock(qwen)
        client.update_weights(saved(nudge(pipeline.transformer, 1), tmp_path / "all.safetensors"))
        client.update_weights(nudge(pipeline.transformer, 2, "blocks"))
        client.update_weights(nudge(pipeline.text_encoder, 3), "text_encoder")
        os.link(tmp_path / "all.safetensors", tmp_path / "best.safetensors")
        client.sleep()
        version = client.update_weights(nudge(pipeline.transformer, 4, "attn"))
        client.wake_up()
        assert_gives(client, pipeline)
        kill_worker(client)
        assert assert_gives(client, pipeline).weights_version == version

    def test_a_dora_is_made_anew_of_the_new_weights(self, client, qwen):
        pipeline = load_stock(qwen)
        config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_v"], use_dora=True, init_lora_weights=False)
        pipeline.transformer.add_adapter(config)
        dora = peft.get_peft_model_state_dict(pipeline.transformer)
        assert_close(client.generate(**CALL, lora=dora).images, oracle(pipeline, **CALL))
        bases = nudge(pipeline.transformer, 1, "base_layer")
        client.update_weights({name.replace(".base_layer", ""): base.mul_(2) for name, base in bases.items()})
        assert_close(client.generate(**CALL, lora=dora).images, oracle(pipeline, **CALL))

    def test_an_urgent_request_passes_a_backlog_of_its_own_size(self, client, qwen):
        call = LONG | {"num_inference_steps": 300, "height": 128, "width": 128}
        backlog = [client.submit("backlog", **call, num_images_per_prompt=2) for _ in range(10)]
        update = begin_in_background(client, qwen)
        urgent = client.submit("urgent", **call, num_images_per_prompt=2, priority=1)
        next(iter(urgent))
        assert not update.done() and not backlog[-1].done()
        steering.abort(client, urgent, *backlog)
        update.result(PATIENCE)

    def test_a_file_that_changes_while_its_update_waits_changes_nothing(self, client, qwen, tmp_path):
        running = client.submit("long", **LONG | {"height": 512, "width": 512})
        update = begin_in_background(client, saved(trained(qwen, 1)[1], tmp_path / "new.safetensors"))
        (tmp_path / "new.safetensors").unlink()
        running.abort()
        with pytest.raises(InvalidRequestError, match="has changed or gone"):
            update.result(PATIENCE)
        assert_gives(client, stock(qwen))

    def test_earlier_requests_finish_first_and_only_short_ones_pass(self, client, qwen):
        pipeline, tensors = trained(qwen, 1)
        old = client.stats()["weights_version"]
        running = client.submit("long", **LONG | {"height": 256, "width": 256})
        update = begin_in_background(client, tensors)
        kept_out, aborted = (client.submit("as long", **LONG | {"height": 256, "width": 256}) for _ in range(2))
        assert assert_gives(client, stock(qwen)).weights_version == old
        steering.abort(client, aborted)
        assert aborted.done() and client.stats()["waiting"] == 1
        assert not update.done() and not steering.calls("step", prompt="as long")
        running.abort()
        assert update.result(PATIENCE) == old + 1
        next(iter(kept_out))
        assert_gives(client, pipeline)
        kept_out.abort()

    def test_an_update_that_is_cancelled_or_whose_client_leaves_holds_nobody_up(self, client, qwen):
        async def cancel():
            async with calotype.AsyncClient.connect(client.address) as other:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(other.update_weights(trained(qwen, 1)[1]), 0.5)
                second = await other.submit("second", **LONG)
                async for _ in second:
                    break
                running.abort()
                second.abort()
                return await other.update_weights(qwen)

        version = client.stats()["weights_version"]
        running = client.submit("long", **LONG | {"height": 512, "width": 512})
        assert asyncio.run(cancel()) == version + 1
        with calotype.Client.connect(client.address) as other:
            OutgoingUpdate(other._connection, trained(qwen, 1)[1], "transformer").begin().result(PATIENCE)
            waiting = client.submit(**CALL)
            with pytest.raises(CalotypeError, match="cannot sleep while requests are running"):
                client.sleep()
        assert_close(waiting.result(PATIENCE).images, oracle(qwen, **CALL))
        assert waiting.result().weights_version == version + 1

    @full
    @pytest.mark.parametrize("action", ["exit", "raise"])
    def test_a_worker_that_fails_halfway_is_replaced_by_one_with_the_update(self, client, qwen, action):
        pipeline, tensors = trained(qwen, 1)
        restarts = client.stats()["restarts"]
        steering.arm("rewritten", action, after=3)
        client.update_weights(tensors)
        assert client.stats()["restarts"] == restarts + 1
        assert_gives(client, pipeline)


def test_updates_race_requests_on_two_replicas_and_each_result_is_of_the_version_that_it_names(qwen):
    pipelines = [stock(qwen), trained(qwen, 1)[0], trained(qwen, 2)[0]]
    calls = [CALL, EDIT, CALL | {"num_inference_steps": 12, "seed": 2}]
    expected = [[oracle(pipeline, **call) for call in calls] for pipeline in pipelines]
    assert all(np.abs(one[0] - other[0]).max() > 0.01 for one, other in itertools.combinations(expected, 2))
    seen = set()
    stop = threading.Event()

    def keep_asking(index):
        while not stop.is_set():
            known = client.stats()["weights_version"]
            result = client.generate(**calls[index])
            assert result.weights_version >= known
            assert_close(result.images, expected[result.weights_version % 3][index])
            seen.add((result.weights_version, index))

    def has_served(version):
        return any(asker.done() for asker in askers) or {(version, index) for index in range(3)} <= seen

    with steering.start(qwen, data_parallel_size=2) as client, ThreadPoolExecutor(6) as threads:
        askers = [threads.submit(keep_asking, index % 3) for index in range(6)]
        try:
            for version in range(1, 8):
                if version == 5:
                    kill_worker(client, rank=1)
                assert client.update_weights(pipelines[version % 3].transformer.state_dict()) == version
                steering.clear_log()
                eventually(lambda version=version: has_served(version), PATIENCE)
                eventually(lambda: all(steering.calls("decoded", rank=rank) for rank in (0, 1)), PATIENCE)
        finally:
            stop.set()
        for asker in askers:
            asker.result()


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor_parallel_size": 2}),
        pytest.param({"sequence_parallel_size": 2}, marks=full),
        pytest.param({"cfg_parallel_size": 2}, marks=full),
        pytest.param({"step_execution": False}, marks=full),
        pytest.param({"compile": True}, marks=full),
    ],
    ids="-".join,
)
def test_updates_and_rollouts_under_each_layout(layout, client, qwen):
    rollouts = [CALL | NOISY, EDIT | NOISY | {"true_cfg_scale": 2.5, "negative_prompt": "blur"}]
    with steering.start(qwen, step_timeout=10 * PATIENCE, **layout) as parallel:
        for call, job in [(call, parallel.submit(**call)) for call in rollouts]:
            assert_trajectory_matches(job.result(PATIENCE), stock(qwen), call)
            alone = client.generate(**call).trajectory
            assert (job.result().trajectory.latents - alone.latents).abs().max() < 1e-4
        pipeline = load_stock(qwen)
        for component in ("transformer", "text_encoder"):
            parallel.update_weights(nudge(pipeline.components[component], 1), component)
        for call in rollouts:
            assert_trajectory_matches(parallel.generate(**call), pipeline, call)
        answers = parallel.collective_rpc("echo_unlogged", args=[torch.arange(3)])
        assert [answer.tolist() for answer in answers] == [[0, 1, 2]] * parallel.info.config.world_size


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("flux1", {"quantization": "int8"}),
        ("flux1", {"quantization": "fp8", "tensor_parallel_size": 2}),
        ("sd3", {"quantization": "int8"}),
    ],
)
def test_a_quantised_engine_gives_what_one_that_started_from_the_new_weights_gives(family, options, tmp_path):
    pipeline = load_stock(checkpoint(family))
    updates = {name: nudge(pipeline.components[name], 1) for name in ("transformer", "text_encoder_2")}
    pipeline.save_pretrained(tmp_path)
    call = example_call(family) | {"seed": 0, "output_type": "np"}
    with steering.start(tmp_path, **options) as client:
        expected = client.generate(**call).images
    assert psnr(expected, oracle(quantise_by_hand(pipeline, options["quantization"]), **call)) > 25
    with steering.start(checkpoint(family), **options) as client:
        assert np.abs(client.generate(**call).images - expected).max() > 0.01
        for component, tensors in updates.items():
            client.update_weights(tensors, component)
        assert_close(client.generate(**call).images, expected)


@full
@pytest.mark.parametrize(
    ("family", "components"), [("sd3", ["transformer", "vae"]), ("sdxl", ["unet", "text_encoder"])]
)
def test_through_the_adapter(family, components):
    pipeline = load_stock(checkpoint(family))
    call = example_call(family) | {"seed": 0, "output_type": "np"}
    with steering.start(checkpoint(family)) as client:
        for component in components:
            before = client.generate(**call).images
            client.update_weights(nudge(pipeline.components[component], 1), component)
            assert np.abs(assert_gives(client, pipeline, call).images - before).max() > 0.01
        kill_worker(client)
        assert_gives(client, pipeline, call)


@full
def test_a_makers_file_updates_an_engine_unless_it_holds_gguf_blocks(tmp_path):
    model = checkpoint("flux1")
    pipeline, tensors = trained(model, 1)
    file = saved(in_makers_layout("flux1", tensors), tmp_path / "new.safetensors")
    with steering.start(model) as client:
        client.update_weights(file)
        assert_gives(client, pipeline, first_call("flux1"))
    stored = in_makers_layout("flux1", weights_of(model, "transformer"))
    gguf, _ = saved_as_gguf(stored, tmp_path / "old.gguf", lambda name: "Q8_0")
    with steering.start(model, components={"transformer": gguf}) as client:
        before = client.generate(**first_call("flux1")).images
        with pytest.raises(InvalidRequestError, match="held in its file's own quantised format"):
            client.update_weights(file)
        client.update_weights(gguf)
        assert_close(client.generate(**first_call("flux1")).images, before)


@full
def test_an_engine_with_a_merged_lora_is_not_updated(qwen, tmp_path):
    with (
        steering.start(qwen, merged_lora=make_lora(qwen, tmp_path / "lora.safetensors")) as client,
        pytest.raises(InvalidRequestError, match="would undo merged_lora"),
    ):
        client.update_weights(qwen)


@full
def test_the_engine_ends_rather_than_restart_from_a_file_that_has_changed(qwen, tmp_path):
    with steering.start(qwen, max_restarts=1) as client:
        client.update_weights(saved(trained(qwen, 1)[1], tmp_path / "new.safetensors"))
        saved(trained(qwen, 2)[1], tmp_path / "new.safetensors")
        kill_worker(client)
        with pytest.raises(EngineDeadError, match=r"new\.safetensors has changed or gone"):
            client.generate(**CALL)


@full
def test_the_engine_ends_rather_than_restart_without_the_copy_that_a_stalled_update_has_taken(qwen):
    pipeline, tensors = trained(qwen, 1)
    with steering.start(qwen, step_timeout=4) as client:
        client.update_weights(tensors)
        with OutgoingUpdate(client._connection, trained(qwen, 2)[1], "transformer") as stalled:
            stalled.write(stalled.begin().result(PATIENCE))
            assert assert_gives(client, pipeline).weights_version == 1
            with pytest.raises(CalotypeError, match="did not write its tensors within step_timeout=4"):
                stalled.commit().result(PATIENCE)
        os.kill(client.stats()["worker_pids"][0], signal.SIGKILL)
        assert "cannot get the current weights" in client.wait_closed()


def test_tensors_that_workers_read_in_place_cannot_outlast_a_restart_until_they_are_replaced(qwen, monkeypatch):
    """Host memory of the caller's stands in for its GPU memory, which takes the same way through the engine."""

    def as_if_on_a_gpu(tensors):
        return {name: SentTensor("float32", tuple(own.shape), 0, ipc.export(own)) for name, own in tensors.items()}

    def update_in_place(tensors):
        with monkeypatch.context() as patch:
            patch.setattr(weights, "describe", as_if_on_a_gpu)
            client.update_weights(tensors)

    pipeline, tensors = trained(qwen, 1)
    with steering.start(qwen) as client:
        update_in_place(tensors)
        assert_gives(client, pipeline)
        assert not engines_memory(client) and not client.stats()["can_restart"]
        client.update_weights(tensors)
        assert client.stats()["can_restart"]
        kill_worker(client)
        assert_gives(client, pipeline)
        update_in_place({OUTPUT: tensors[OUTPUT]})
        with steering.hold("step") as gate:
            job = client.submit(**CALL)
            os.kill(gate.wait(), signal.SIGKILL)
        with pytest.raises(EngineDeadError, match="cannot get the current weights: they were given as CUDA tensors"):
            job.result(PATIENCE)


@full
def test_a_replica_that_started_during_an_abandoned_update_is_given_up_and_the_other_serves(qwen):
    pipeline, tensors = trained(qwen, 1)
    with steering.start(qwen, data_parallel_size=2) as client:
        client.update_weights(tensors)
        with OutgoingUpdate(client._connection, tensors, "transformer") as abandoned:
            abandoned.begin().result(PATIENCE)
            kill_worker(client, rank=1)
            eventually(lambda: client.stats()["replicas_ready"] == 2, PATIENCE)
        for result in client.generate([CALL["prompt"]] * 6, seed=0, **SMALL):
            assert_close(result.images, oracle(pipeline, **CALL))
        assert client.collective_rpc("ping") == [0, None]


@full
def test_a_worker_that_is_starting_keeps_the_copy_that_it_reads(qwen):
    with steering.start(qwen) as client:
        client.update_weights(trained(qwen, 1)[1])
        with OutgoingUpdate(client._connection, qwen, "transformer") as update:
            update.begin().result(PATIENCE)
            with steering.hold("load") as gate:
                kill_worker(client)
                gate.wait()
                version = update.commit()
                client.stats()
        assert version.result(PATIENCE) == 2 and client.stats()["restarts"] == 1
        assert_gives(client, stock(qwen))


def test_an_alias_shares_its_memory_but_not_its_storage():
    tensor = torch.arange(12.0)[2:8].view(2, 3)
    alias = weights._alias(tensor)
    assert alias.data_ptr() == tensor.data_ptr() and torch.equal(alias, tensor)
    assert alias.untyped_storage()._cdata != tensor.untyped_storage()._cdata
