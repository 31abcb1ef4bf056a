"""`DiffusionEngine` embedded in this process."""

import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import calotype
from calotype import ipc
from calotype.engine import (
    DiffusionConfig,
    DiffusionEngine,
    DiffusionExecutionMode,
    DiffusionOutput,
    DiffusionRequest,
    DiffusionSamplingParams,
)
from calotype.inputs.checkpoint import Checkpoint
from calotype.models.registry import planner_class
from calotype.scheduler import RequestScheduler, StepScheduler
from tests.support import (
    PATIENCE,
    SMALL,
    assert_close,
    assert_idle,
    checkpoint,
    eventually,
    is_gone,
    oracle,
    picture,
    steering,
)


class MeasuringEngine(DiffusionEngine):
    default_diffusion_model_runner_cls = "tests.support.runner.MeasuringRunner"


class CountingScheduler(StepScheduler):
    cycles = 0

    def schedule(self):
        self.cycles += 1
        return super().schedule()


@pytest.fixture(scope="module")
def started(qwen):
    """An engine and its scheduler, with the statistics and the log as its start left them."""
    config = DiffusionConfig(
        qwen, device="cpu", engine_backend=MeasuringEngine, profile_dir=steering.folder(), max_num_batched_tokens=4096
    )
    scheduler = CountingScheduler(config)
    steering.clear_log()
    with DiffusionEngine.make_engine(config, scheduler) as engine:
        yield engine, scheduler, engine.stats(), steering.calls("encoded", "step")


@pytest.fixture
def engine(started):
    engine = started[0]
    yield engine
    assert_idle(engine)


def request(name, prompt="a fox", inputs=None, **changes):
    fields = {key: changes.pop(key) for key in list(changes) if key.startswith(("emit_", "use_"))}
    sampling = DiffusionSamplingParams.from_arguments(SMALL | {"seed": 0} | changes)
    return DiffusionRequest(name, prompt, sampling, inputs or {}, **fields)


def collect(stream):
    async def read():
        return [output async for output in stream]

    return asyncio.run(read())


def test_start_up_measures_the_pool_warms_up_and_leaves_no_trace(started):
    engine, scheduler, stats, log = started
    assert type(engine) is MeasuringEngine
    assert (engine.execution_mode, engine.dp_concurrent) == (DiffusionExecutionMode.STEP_BATCH, False)
    assert scheduler.cycles > 0
    assert [call.stage for call in log] == ["encoded", "step", "step"] * 2
    assert all("reference0" in call.encoded for call in log if call.stage == "encoded")
    assert stats["kv_pages_total"] == 65 + 100  # the default-size edit's own pages, and the spare ones
    assert [stats[key] for key in ("forward_passes", "completed", "prefix_hit_tokens", "kv_pages_in_use")] == [0] * 4


def test_resolving_the_engine_class():
    def resolve(backend):
        return DiffusionEngine.resolve_engine_class(DiffusionConfig("model", engine_backend=backend))

    assert {resolve("default"), resolve(None), resolve("")} == {DiffusionEngine}
    assert {resolve(MeasuringEngine), resolve("tests.engine.test_engine.MeasuringEngine")} == {MeasuringEngine}
    for backend, error in (
        (dict, TypeError),
        ("json.JSONDecoder", TypeError),
        ("no.Such", ValueError),
        (3, ValueError),
    ):
        with pytest.raises(error):
            resolve(backend)


def test_a_scheduler_of_the_wrong_mode_is_refused(qwen):
    config = DiffusionConfig(qwen)
    with pytest.raises(ValueError, match="RequestScheduler cannot run in step_batch mode"):
        DiffusionEngine(config, RequestScheduler(config))


def test_a_stream_keeps_outputs_that_came_before_its_reader(engine, qwen):
    image = {"image": ipc.export(picture(1))}
    name = engine.add_request(
        request("a", inputs=image, output_resolution=64, emit_request_lifecycle=True, emit_progress=True)
    )
    del image
    assert_idle(engine)
    outputs = collect(engine.get_output_stream(name))
    assert [(o.started, o.step, o.finished) for o in outputs] == [(1, 0, 0), (0, 1, 0), (0, 2, 0), (0, 3, 1)]
    expected = oracle(qwen, "a fox", seed=0, image=picture(1), output_resolution=64, **SMALL)
    assert_close(ipc.read(outputs[-1].media.data), expected)
    with pytest.raises(RuntimeError, match="no unread stream"):
        collect(engine.get_output_stream(name))


def test_waiting_from_many_threads_and_whole_requests_beside_stepping_ones(engine, qwen):
    requests = [request(f"r{seed}", seed=seed, use_step_execution=seed % 2 == 0) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(engine.add_req_and_wait_for_response, requests))
    for seed, output in enumerate(outputs):
        assert_close(ipc.read(output.media.data), oracle(qwen, "a fox", seed=seed, **SMALL))


def test_starting_at_a_later_step_continues_a_picture(engine, qwen):
    from tests.support import stock

    seen = []
    expected = oracle(
        stock(qwen), "a fox", seed=0, callback_on_step_end=lambda *call: seen.append(call[3]["latents"]) or {}, **SMALL
    )
    resumed = request("resumed", inputs={"latents": ipc.export(seen[0])})
    resumed.sampling_params.step_index = 1
    output = engine.add_req_and_wait_for_response(resumed)
    assert_close(ipc.read(output.media.data), expected)
    assert output.total_steps == 2


def test_step_streaming_has_timings_and_the_old_names_warn_once(engine):
    ((final,),) = collect(engine.step_streaming(request("a")))
    assert final.finished
    assert {"preprocess", "queue", "execution", "postprocess", "encode", "denoise", "decode"} == set(final.metrics)
    assert 0 < final.metrics["denoise"] < final.metrics["execution"]
    with pytest.warns(DeprecationWarning) as warnings:
        for _ in range(2):
            assert asyncio.run(engine.step(request("a", emit_progress=True)))[0].media is not None
            assert asyncio.run(engine.async_add_req_and_wait_for_response(request("a"))).finished
    assert len(warnings) == 2


def test_postprocess_raises_by_kind(engine):
    for output, error in (
        (DiffusionOutput(aborted=True), calotype.DiffusionRequestAbortedError),
        (DiffusionOutput(error="bad", error_type="InvalidRequestError"), calotype.InvalidRequestError),
        (DiffusionOutput(error="bad"), calotype.GenerationError),
    ):
        with pytest.raises(error):
            engine.postprocess_output(request("a"), output)
    assert engine.postprocess_output(request("a"), DiffusionOutput())[0].media is None


def test_a_refused_request_leaves_nothing(engine):
    with pytest.raises(calotype.InvalidRequestError, match="height"):
        engine.add_request(request("a", height=50))
    engine.add_request(request("a", num_inference_steps=1000))
    with pytest.raises(ValueError, match="in use"):
        engine.add_request(request("a"))
    engine.abort(["a", "a", "unknown"])
    assert [output.aborted for output in collect(engine.get_output_stream("a"))] == [True]


def test_an_abort_during_the_last_forward_wins(engine):
    with steering.hold("step") as gate:
        stream = engine.async_add_req_and_stream_response(request("a", num_inference_steps=1))
        gate.wait()
        engine.abort("a")
    assert [(output.aborted, output.media) for output in collect(stream)] == [(True, None)]


def test_abandoning_a_stream_aborts_its_request(engine):
    before = engine.stats()["aborted"]

    async def leave_early():
        async for _ in engine.step_streaming(request("left", num_inference_steps=1000, emit_progress=True)):
            break

    with steering.hold("step", after=1):
        asyncio.run(leave_early())
        engine.async_add_req_and_stream_response(request("never read", num_inference_steps=1000))
        gc.collect()
    eventually(lambda: engine.stats()["aborted"] == before + 2)


def test_a_failed_stage_fails_its_own_request_only(engine, qwen):
    for stage in ("encode", "decode"):
        steering.arm(stage, "raise", prompt=f"bad {stage}", times=None)
        streams = [engine.async_add_req_and_stream_response(request(p, p)) for p in (f"bad {stage}", "a fox")]
        (bad,), (good,) = map(collect, streams)
        assert f"injected fault in {stage}" in bad.error
        assert_close(ipc.read(good.media.data), oracle(qwen, "a fox", seed=0, **SMALL))


def test_collective_calls(engine):
    assert engine.collective_rpc("ping") == [0]
    assert engine.collective_rpc("echo", args=({"a": [1, b"x"]},), unique_reply_rank=0) == {"a": [1, b"x"]}
    assert asyncio.run(engine.async_collective_rpc("echo", kwargs={"value": 3})) == [3]
    with pytest.raises(RuntimeError, match=r"(?s)rank 0: KeyError: 'boom'.*Traceback"):
        engine.collective_rpc("explode")
    for method in ("missing", "unmarked", "forward", "unsendable"):
        with pytest.raises(RuntimeError, match="rank 0"):
            engine.collective_rpc(method)
    for bad in (
        {"method": "_sleep"},
        {"method": "ping", "unique_reply_rank": 1},
        {"method": "echo", "args": (object(),)},
    ):
        with pytest.raises(ValueError, match=r"method|rank|plain"):
            engine.collective_rpc(**bad)
    assert engine.collective_rpc("ping") == [0]


def test_a_late_reply_reaches_no_other_call_and_an_expired_call_never_runs(engine):
    with steering.hold("echo") as gate:
        with pytest.raises(TimeoutError):
            engine.collective_rpc("echo", timeout=0.5, args=("slow",))
        gate.wait()
        with pytest.raises(TimeoutError):
            engine.collective_rpc("echo", timeout=0.05, args=("expired",))
        with pytest.raises(TimeoutError):
            asyncio.run(engine.async_collective_rpc("echo", timeout=0.05, args=("expired too",)))
    assert engine.collective_rpc("echo", args=("next",)) == ["next"]
    assert [call.value for call in steering.calls("echo")] == ["slow", "next"]


def test_profile_writes_a_trace(engine, caplog):
    engine.profile()
    with pytest.raises(RuntimeError, match="already"):
        engine.profile(profile_prefix="again")
    engine.add_req_and_wait_for_response(request("a"))
    engine.profile(is_start=False)
    (trace,) = steering.folder().glob("diffusion_*_rank0.json")
    assert any("attention" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    engine.profile(is_start=False)
    assert "no profile is being recorded" in caplog.text


def test_a_workers_state_describes_its_request(engine):
    asked = request(
        "described", "uncached", height=32, true_cfg_scale=2, negative_prompt="nor", num_inference_steps=1000
    )
    stream = engine.async_add_req_and_stream_response(asked)
    state = eventually(lambda: engine.collective_rpc("describe_state", args=("described",))[0])
    (positive,), (negative,) = state.pop("txt_seq_lens"), state.pop("negative_txt_seq_lens")
    assert positive - negative == len("uncached") - len("nor")  # the test tokenizer has a token for each byte
    assert state == {"do_true_cfg": True, "img_shapes": [[1, 2, 4]], "negative_prompt_embeds_mask": None}
    engine.abort("described")
    assert collect(stream)[-1].aborted


def test_close_ends_streams_and_calls(started):
    engine = started[0]
    (worker,) = engine.stats()["worker_pids"]
    stream = engine.async_add_req_and_stream_response(request("a", num_inference_steps=1000))
    with ThreadPoolExecutor(1) as thread, steering.hold("echo") as gate:
        call = thread.submit(engine.collective_rpc, "echo", args=(1,))
        gate.wait()
        engine.close()
        with pytest.raises(calotype.EngineDeadError, match="closed"):
            call.result(PATIENCE)
    engine.close()
    assert collect(stream)[-1].error == "the engine is closed"
    assert is_gone(worker)
    engine.abort("a")
    for refused in (lambda: engine.add_request(request("b")), lambda: engine.collective_rpc("ping")):
        with pytest.raises(RuntimeError, match="closed"):
            refused()


@pytest.mark.full
def test_a_model_that_fills_the_device_still_gets_the_pages_of_a_usual_request(qwen, caplog):
    options = steering.options() | {"diffusion_model_runner_cls": "tests.support.runner.OverdrawnRunner"}
    config = DiffusionConfig(qwen, step_execution=False, **options)
    with DiffusionEngine(config) as engine:
        assert engine.execution_mode is DiffusionExecutionMode.REQUEST_BATCH
        assert engine.stats()["kv_pages_total"] > 64  # a 1024 px reference, and some text
        assert "fills more than gpu_memory_utilization" in caplog.text
        engine.run_startup_warmup()
        assert engine.add_req_and_wait_for_response(request("usual")).media is not None


@pytest.mark.full
def test_memory_is_never_measured_with_a_request_that_did_not_run(qwen, caplog):
    config = DiffusionConfig(qwen, device="cpu", profile_dir=steering.folder(), max_model_len=99)
    with MeasuringEngine(config) as engine:
        assert "a request of the default size fails here" in caplog.text
        assert "max_model_len is 99" in caplog.text
        assert engine.stats()["kv_pages_total"] == 10  # a tenth of what the weights leave
        assert engine.add_req_and_wait_for_response(request("small")).media is not None


def test_request_batching_is_refused_where_it_would_do_nothing(qwen):
    with pytest.raises(calotype.InvalidRequestError, match="request_batching is for the diffusers adapter"):
        DiffusionEngine(DiffusionConfig(qwen, request_batching=True))


def test_intake_notes_which_guidance_was_given():
    folder = Checkpoint(checkpoint("wan2.2"))
    planner = planner_class("AnyOtherName", "WanPipeline")(folder, DiffusionConfig(str(folder.path)))

    def flags(**arguments):
        asked = DiffusionRequest("id", "a fox", DiffusionSamplingParams(**arguments))
        sampling = planner.plan(asked, ipc.read).sampling_params
        return (
            sampling.guidance_scale_provided,
            sampling.guidance_scale_2_provided,
            sampling.do_classifier_free_guidance,
        )

    assert flags() == (False, False, True)
    assert flags(guidance_scale=0.0) == (True, False, False)
    assert flags(guidance_scale_2=0.0) == (False, True, True)
