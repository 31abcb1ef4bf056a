"""The router alone, with replicas that have no workers."""

from unittest import mock

from calotype.engine.output_processor import OutputProcessor, RequestTracker
from calotype.engine.replica import Replica
from calotype.engine.router import RequestRouter
from calotype.ipc.messages import Mode, StepDone
from calotype.outputs import BatchRunnerOutput, DiffusionOutput, RunnerOutput
from tests.scheduler.test_scheduler import make_request, make_scheduler


class Bench:
    """One replica and one request, driven as the core drives them."""

    def __init__(self):
        self.scheduler = make_scheduler()
        self.replica = Replica(0, self.scheduler, executor=mock.Mock())
        self.outputs = OutputProcessor()
        self.router = RequestRouter([self.replica], self.outputs, Mode())
        self.tracker = RequestTracker(make_request("a", steps=9, seed=0))
        self.outputs.add(self.tracker)
        self.router.place(self.tracker)

    def dispatch(self):
        output = self.replica.schedule()
        self.replica.execute(output)
        return output

    def answer(self, step, *entries):
        done = StepDone(step.step_id, BatchRunnerOutput(list(entries)))
        output = self.replica.on_step_done(done)
        self.outputs.on_step_done(self.scheduler, output, done)
        self.router.finish(self.replica, self.scheduler.update_from_output(output, done.output))


def ran_out():
    return RunnerOutput("a", None, True, DiffusionOutput(error="no memory", out_of_memory=True))


def test_a_request_that_is_aborted_just_after_running_out_of_memory_does_not_run_again():
    bench = Bench()
    failing = bench.dispatch()
    behind_it = bench.dispatch()
    bench.answer(failing, ran_out())
    bench.router.abort([bench.tracker])
    bench.answer(behind_it)
    assert bench.tracker.done and not bench.scheduler.has_requests()


def test_a_request_gets_one_retry_however_it_ran_out_of_memory():
    bench = Bench()
    bench.router.requeue(bench.replica, running={"a"}, blamed={"a"}, cause="no memory", out_of_memory=True)
    retry = bench.dispatch()
    assert (retry.scheduled_request_ids, retry.kv_pool_pages) == (["a"], 1)
    bench.answer(retry, ran_out())
    assert bench.tracker.wait().error == "no memory"


def test_a_video_that_has_sent_chunks_does_not_go_on_with_other_weights():
    bench = Bench()
    bench.tracker.on_step(9, DiffusionOutput(media=mock.Mock()))
    bench.router.hold_back({None})
    bench.router.gate.begin_closing()
    assert bench.router.gate.try_close()
    bench.router.gate.version += 1
    bench.router.open_gate()
    bench.router.hold_back(set())
    assert "the weights have changed" in bench.tracker.wait().error
