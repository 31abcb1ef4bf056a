"""The scheduler alone, against a pretend worker that checks every page it is told to read or write."""

import itertools
from collections import Counter, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from calotype.config import DiffusionConfig
from calotype.inputs.hashing import Block, page_hashes
from calotype.kv import DiffusionKVMetadata, DiffusionKVRequest, KVContext
from calotype.outputs import BatchRunnerOutput, DiffusionOutput, RunnerOutput
from calotype.request import DiffusionRequest, DiffusionSamplingParams, Plan
from calotype.scheduler import (
    CachedRequestData,
    Capacity,
    DiffusionSchedulerOutput,
    NewRequestData,
    RequestBatchSamplingParamsKey,
    RequestScheduler,
    StepBatchSamplingParamsKey,
    StepScheduler,
    validate_new_request_data_identity,
)
from calotype.scheduler import DiffusionRequestStatus as Status
from calotype.scheduler.ageing import AGEING_RATIO

PAGE = 16
BUDGET = 256


def make_scheduler(kind=StepScheduler, pages=8, budget=BUDGET, max_pages=0, pin_on_sender=None, **options):
    scheduler = kind(DiffusionConfig("model", page_size=PAGE, **options))
    scheduler.configure(scheduler.od_config, pin_on_sender)
    scheduler.initialize(Capacity(pages, budget, 32, ("sequence", "text"), max_pages=max_pages))
    return scheduler


def make_request(name, steps=2, tokens=16, prefixes=((),), context=None, encode=0, priority=0, **sampling):
    """Each of `prefixes` is a branch, given as (content, length) blocks."""
    contexts = (KVContext("text", "text", 20, page_hashes([Block(context, 20)], PAGE, "text")),) if context else ()
    sequences = tuple(
        DiffusionKVRequest(
            branch,
            sum(length for _, length in prefix),
            tokens,
            page_hashes([Block(*block) for block in prefix], PAGE, ""),
            contexts,
            branch,
        )
        for branch, prefix in enumerate(prefixes)
    )
    params = DiffusionSamplingParams.from_arguments({"num_inference_steps": steps} | sampling)
    plan = Plan(tokens * len(prefixes), encode)
    return DiffusionRequest(name, "", params, priority=priority, plan=plan, diffusion_kv_requests=sequences)


def answer(scheduler, output, loads=None):
    """Every scheduled request takes its step."""
    entries = []
    for name in output.scheduled_request_ids:
        state = scheduler.get_request_state(name)
        step = (state.step_index or 0) + 1
        done = step == state.req.total_steps or scheduler.runs_whole(state.req)
        entries.append(RunnerOutput(name, step, done, DiffusionOutput() if done else None))
    return scheduler.update_from_output(output, BatchRunnerOutput.from_list(entries), loads)


def run(scheduler, steps):
    batches = []
    for _ in range(steps):
        output = scheduler.schedule()
        batches.append("".join(output.scheduled_request_ids))
        answer(scheduler, output)
    return batches


blocks = st.lists(st.sampled_from([(b"a", 16), (b"b", 21), (b"c", 7), (b"d", 32)]), max_size=2).map(tuple)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        policy=st.sampled_from(["shortest", "shortest", "fifo"]),
        pages=st.integers(4, 9),
        seqs=st.integers(1, 4),
        groups=st.sampled_from([1, 1, 2]),
        max_pages=st.sampled_from([0, 9]),
    )
    def start(self, policy, pages, seqs, groups, max_pages):
        self.scheduler = make_scheduler(
            pages=pages, max_pages=max_pages, scheduling_policy=policy, max_num_seqs=seqs, cfg_parallel_size=groups
        )
        self.pool_pages, self.short_of_memory = pages, set()
        self.names = (f"r{number}" for number in itertools.count())
        self.requests, self.sequences, self.steps_run, self.dispatched = {}, {}, Counter(), Counter()
        self.endings, self.aborted = Counter(), set()
        self.in_flight = deque()
        self.installed = {}  # on the worker: request -> [(group, page, hash)]
        self.content = {}  # (group, page) -> the hash of what was written there
        self.oldest, self.work_since_oldest_ran, self.next_step_id = None, 0, 0

    @rule(
        steps=st.integers(1, 12),
        tokens=st.sampled_from([4, 16, 100, 300]),
        prefixes=st.lists(blocks, min_size=1, max_size=2),
        context=st.sampled_from([None, None, b"x"]),
        priority=st.sampled_from([0, 0, 1]),
        lora=st.sampled_from([None, None, 1]),
        needs_room=st.sampled_from([False] * 5 + [True]),
    )
    def arrive(self, steps, tokens, prefixes, context, priority, lora, needs_room=False):
        request = make_request(next(self.names), steps, tokens, prefixes, context, priority=priority)
        request.lora_int_id = lora
        self.requests[request.request_id], self.sequences[request.request_id] = request, request.diffusion_kv_requests
        self.scheduler.add_request(request, needs_room=needs_room)
        if needs_room:
            self.short_of_memory.add(request.request_id)
        self.end(self.scheduler.pop_finished())

    @rule(burst=st.integers(5, 30))
    def flood_with_urgent_short_requests(self, burst):
        for _ in range(burst):
            self.arrive(1, 100, [()], None, 1, 2)
            self.run_one_step()

    @precondition(lambda self: self.live())
    @rule(data=st.data())
    def abort(self, data):
        name = data.draw(st.sampled_from(self.live()))
        if not self.scheduler.get_request_state(name).is_finished():
            self.aborted.add(name)
        self.scheduler.finish_requests(name, Status.FINISHED_ABORTED)
        self.end(self.scheduler.pop_finished())

    @precondition(lambda self: self.live())
    @rule(data=st.data())
    def preempt(self, data):
        name = data.draw(st.sampled_from(self.live()))
        if self.scheduler.preempt_request(name):
            assert self.scheduler.get_request_state(name).status is Status.PREEMPTED

    @precondition(lambda self: len(self.in_flight) < 2)
    @rule()
    def dispatch(self):
        idle, had_work = not self.in_flight, self.scheduler.has_requests()
        waiting = [
            n for n in self.live() if n not in self.aborted and self.dispatched[n] < self.requests[n].total_steps
        ]
        waiting = [name for name in waiting if not self.scheduler.get_request_state(name).is_finished()]
        turn_cost = waiting and self.most_that_a_turn_costs(waiting[0])
        output = self.scheduler.schedule()
        names = output.scheduled_request_ids
        assert output.step_id == self.next_step_id
        assert names or not (idle and had_work), "nothing is in flight, yet nothing was scheduled"
        assert len(names) == len(set(names)) <= self.scheduler.od_config.max_num_seqs
        assert len({self.requests[name].lora_int_id for name in names}) <= 1
        work = sum(self.requests[name].plan.step_tokens for name in names)
        assert len(names) <= 1 or work <= BUDGET
        self.next_step_id += 1
        self.dispatched.update(names)
        self.in_flight.append(output)

        if not waiting or waiting[0] != self.oldest or self.oldest in names:
            self.work_since_oldest_ran = 0
        elif names:
            assert self.work_since_oldest_ran < AGEING_RATIO * turn_cost
            self.work_since_oldest_ran += work
        self.oldest = waiting[0] if waiting else None

    @precondition(lambda self: self.in_flight)
    @rule(fails=st.sampled_from([False] * 5 + [True]))
    def work(self, fails):
        output = self.in_flight.popleft()
        for name in output.finished_req_ids | output.preempted_req_ids:
            self.installed.pop(name, None)
        if output.kv_pool_pages is not None:
            assert not self.installed, "the pool is replaced under a request"
            self.pool_pages, self.content = output.kv_pool_pages, {}
        for new in output.scheduled_new_reqs:
            self.install(new.request_id, new.diffusion_kv_metadata, fails)
            if new.request_id in self.short_of_memory:
                assert self.pool_pages == max(1, new.diffusion_kv_metadata.num_pages)
        entries = []
        for name in output.scheduled_request_ids:
            if fails:
                self.installed[name] = None
                entries.append(RunnerOutput(name, None, True, DiffusionOutput(error="failed")))
            elif self.installed[name] is not None:
                assert all(self.content.get((group, page)) == key for group, page, key in self.installed[name])
                self.steps_run[name] += 1
                done = self.steps_run[name] == self.requests[name].total_steps
                entries.append(RunnerOutput(name, self.steps_run[name], done, DiffusionOutput() if done else None))
        self.end(self.scheduler.update_from_output(output, BatchRunnerOutput.from_list(entries)))

    def most_that_a_turn_costs(self, name):
        """One step and, unless it has its pages in a pool that keeps its size, every prefix that it may displace."""
        cost = self.requests[name].plan.step_tokens
        allocator = self.scheduler.allocator
        state = self.scheduler.get_request_state(name)
        if state.installed and allocator.pool_size_for(state, allocator.residents) == allocator.num_pages:
            return cost
        for other in {name, *(resident.request_id for resident in allocator.residents)}:
            cost += sum(sequence.prefix_len + 20 * len(sequence.contexts) for sequence in self.sequences[other])
        return cost

    def install(self, name, metadata, fails):
        assert name not in self.installed
        read_by_others = {(group, page) for pages in self.installed.values() for group, page, _ in pages or ()}
        ranges = [(s, self.sequences[name][s.sequence_id].block_hashes, s.block_ids[0]) for s in metadata.sequences]
        ranges += [(c, self.sequences[name][0].contexts[0].block_hashes, c.block_ids[1]) for c in metadata.contexts]
        self.installed[name], written = [], set()
        for stored, hashes, pages in ranges:
            for index, (page, key) in enumerate(zip(pages, hashes, strict=True)):
                place = (stored.guidance_group, page)
                assert page < self.pool_pages
                if index * PAGE >= stored.cached_prefix_len:
                    assert place not in read_by_others | written, "a page is written while another row has it"
                    written.add(place)
                    self.content[place] = "garbage" if fails else key
                self.installed[name].append((*place, key))

    def end(self, due):
        for name in due:
            assert all(name not in output.scheduled_request_ids for output in self.in_flight)
            state = self.scheduler.pop_request_state(name)
            assert (state.status is Status.FINISHED_ABORTED) == (name in self.aborted)
            assert (state.error is not None) == (state.status is Status.FINISHED_ERROR)
            if state.status is Status.FINISHED_COMPLETED:
                assert self.steps_run[name] == self.dispatched[name] == self.requests[name].total_steps
            self.endings[name] += 1

    def live(self):
        return [name for name in self.requests if not self.endings[name]]

    def run_one_step(self):
        while self.in_flight:
            self.work(fails=False)
        self.dispatch()
        self.work(fails=False)

    @invariant()
    def pages_are_conserved(self):
        states = [self.scheduler.get_request_state(name) for name in self.live()]
        ranges = [stored for state in states if state.allocation for stored in state.allocation.ranges]
        for group, pool in enumerate(self.scheduler.allocator.pools):
            held = {page for stored in ranges if stored.group == group for page in stored.pages}
            assert len(held) + pool.num_available == pool.num_pages

    def teardown(self):
        for _ in range(sum(self.requests[name].total_steps for name in self.live()) + 1):
            self.run_one_step()
        assert all(self.endings[name] == 1 for name in self.requests)
        assert (self.scheduler.allocator.num_held, self.installed) == (0, {})
        assert (self.scheduler.num_running, self.scheduler.num_waiting, self.scheduler.backlog) == (0, 0, 0)


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(max_examples=120, stateful_step_count=50)


def queued(*requests, **options):
    scheduler = make_scheduler(**options)
    for request in requests:
        scheduler.add_request(request)
    return scheduler


def test_order_is_priority_then_least_work_or_arrival():
    def requests():
        return make_request("a", 3), make_request("b", 1), make_request("c", 4, priority=1)

    assert run(queued(*requests(), max_num_seqs=1), 8) == list("ccccbaaa")
    assert run(queued(*requests(), max_num_seqs=1, scheduling_policy="fifo"), 8) == list("aaabcccc")


def test_packing_respects_the_budget_and_never_doubles_an_efficient_forward():
    assert run(queued(*(make_request(name, 1, 100) for name in "abc")), 2) == ["ab", "c"]
    assert run(queued(make_request("a", 1, 50), make_request("b", 1, 51), make_request("c", 2, 50)), 1) == ["ac"]
    assert run(queued(make_request("a", 1, 4), make_request("b", 1, 60)), 1) == ["ab"]
    assert run(queued(make_request("a", 1, 1000), make_request("b", 1, 1001)), 2) == ["a", "b"]


def test_a_burst_of_arrivals_is_encoded_a_little_at_a_time():
    scheduler = queued(make_request("a", 6), budget=128)
    run(scheduler, 1)
    for name in "bcd":
        scheduler.add_request(make_request(name, 20, encode=30))
    assert run(scheduler, 2) == ["bca", "dabc"]


def test_another_key_or_a_lack_of_pages_does_not_block_those_behind():
    other = make_request("b")
    other.lora_int_id = 5
    large = make_request("c", prefixes=[[(b"c", 32)]])
    scheduler = queued(make_request("a", 1, prefixes=[[(b"a", 16)]]), other, large, make_request("d", 3), pages=2)
    assert run(scheduler, 1) == ["ad"]


def test_a_preempted_request_keeps_its_pages_until_the_pool_is_short():
    scheduler = queued(make_request("a", 9, prefixes=[[(b"a", 32)]]), pages=3, max_num_seqs=1)
    first = scheduler.schedule()
    answer(scheduler, first)
    scheduler.add_request(make_request("b", 1, prefixes=[[(b"b", 16)]]))
    assert run(scheduler, 1) == ["b"]
    assert scheduler.get_request_state("a").status is Status.PREEMPTED
    resumed = scheduler.schedule()
    assert (resumed.scheduled_cached_reqs.request_ids, resumed.finished_req_ids) == (["a"], {"b"})
    answer(scheduler, resumed)

    scheduler.add_request(make_request("c", 1, prefixes=[[(b"c", 32)]]))
    displacing = scheduler.schedule()
    assert (displacing.scheduled_request_ids, displacing.preempted_req_ids) == (["c"], {"a"})
    answer(scheduler, displacing)
    before, after = (output.scheduled_new_reqs[0].diffusion_kv_metadata for output in (first, scheduler.schedule()))
    assert (before.allocation_generation, after.allocation_generation) == (1, 4)
    assert after.sequences[0].cached_prefix_len == 16


def test_ids_and_step_counts_are_checked():
    scheduler = queued(make_request("a", 1))
    late = make_request("b", 2)
    late.sampling_params.step_index = 2
    for bad in (make_request("a"), make_request(""), make_request("b", 0), late):
        with pytest.raises(ValueError, match=r"id|step"):
            scheduler.add_request(bad)
    run(scheduler, 1)
    with pytest.raises(ValueError, match="in use"):
        scheduler.add_request(make_request("a"))
    scheduler.finish_requests(["a", "unknown"], Status.FINISHED_ABORTED)
    assert scheduler.pop_request_state("a").status is Status.FINISHED_COMPLETED
    scheduler.add_request(make_request("a", 50, sigmas=[1.0, 0.5]))
    output = scheduler.schedule()
    assert (output.finished_req_ids, [new.request_id for new in output.scheduled_new_reqs]) == ({"a"}, ["a"])
    assert scheduler.get_request_state("a").cycles_left == 1
    assert output.scheduled_new_reqs[0].req.diffusion_kv_requests == ()


def test_too_long_a_request_fails_with_its_figures():
    scheduler = queued(make_request("a", tokens=101), max_model_len=100)
    assert scheduler.pop_finished() == {"a"}
    assert scheduler.get_request_state("a").error == "the request is 101 tokens long and max_model_len is 100"
    output = scheduler.schedule()
    assert (output.is_empty, output.finished_req_ids) == (True, {"a"})


@pytest.mark.parametrize(
    ("kind", "entry", "status"),
    [
        (StepScheduler, None, Status.FINISHED_ERROR),
        (StepScheduler, RunnerOutput("a"), Status.FINISHED_ERROR),
        (StepScheduler, RunnerOutput("a", 1), Status.RUNNING),
        (StepScheduler, RunnerOutput("a", 1, result=DiffusionOutput()), Status.RUNNING),
        (StepScheduler, RunnerOutput("a", 1, result=DiffusionOutput(aborted=True)), Status.FINISHED_ABORTED),
        (StepScheduler, RunnerOutput("a", 1, result=DiffusionOutput(error="no")), Status.FINISHED_ERROR),
        (RequestScheduler, RunnerOutput("a", finished=True), Status.FINISHED_ERROR),
        (RequestScheduler, RunnerOutput("a", result=DiffusionOutput()), Status.FINISHED_COMPLETED),
    ],
)
def test_what_each_runner_output_means(kind, entry, status):
    scheduler = queued(make_request("a"), kind=kind)
    due = scheduler.update_from_output(scheduler.schedule(), BatchRunnerOutput.from_list([entry] if entry else []))
    assert scheduler.get_request_state("a").status is status
    assert due == ({"a"} if Status.is_finished(status) else set())


def test_a_whole_request_never_runs_beside_stepping_ones():
    whole = make_request("w", 3)
    whole.use_step_execution = False
    assert run(queued(make_request("a", 2), whole), 4) == ["a", "a", "w", ""]


def test_admission_wait_ends_when_quiet_full_or_due():
    scheduler = queued(make_request("a"), kind=RequestScheduler, request_batch_max_wait_ms=1000, max_num_seqs=3)
    first = scheduler.get_request_state("a").queued_at
    assert scheduler.admission_wait(first) == pytest.approx(0.05)
    scheduler.add_request(make_request("b"))
    scheduler.get_request_state("b").queued_at = first + 0.99
    assert scheduler.admission_wait(first + 0.99) == pytest.approx(0.01)
    scheduler.add_request(make_request("c"))
    assert scheduler.admission_wait(first) == 0


def test_keys():
    def key(kind, per_row=(), **arguments):
        return kind.from_request(make_request("a", **arguments), per_row)

    step, whole = StepBatchSamplingParamsKey, RequestBatchSamplingParamsKey
    assert key(step, steps=2, seed=1) == key(step, steps=9, seed=2) != key(step, height=64)
    assert key(step, ["height"], height=64) == key(step)
    assert key(whole, steps=2) != key(whole, steps=9)
    assert len({key(whole, sigmas=[1.0, 0.5]), key(whole, sigmas=[1.0, 0.5]), whole(sigmas=[1.0])}) == 2
    assert key(whole, sample_solver=" Euler ", flow_shift=3) == whole(
        num_inference_steps=2, sample_solver="euler", flow_shift=3.0
    )


@pytest.mark.parametrize(
    ("name", "default", "other", "splits_steps"),
    [
        ("fps", None, 8, True),
        ("frame_rate", None, 8.0, True),
        ("boundary_ratio", None, 0.5, True),
        ("guidance_rescale", 0.0, 0.7, True),
        ("cfg_normalize", False, True, True),
        ("eta", 0.0, 1.0, False),
        ("strength", None, 0.5, False),
        ("decode_timestep", None, [0.05], False),
        ("decode_noise_scale", None, 0.025, False),
        ("layers", 4, 3, False),
        ("use_en_prompt", False, True, False),
    ],
)
def test_a_pipelines_own_arguments_split_batches(name, default, other, splits_steps):
    step, whole = StepBatchSamplingParamsKey, RequestBatchSamplingParamsKey
    plain, changed = make_request("a"), make_request("b", **{name: other})
    assert getattr(whole.from_request(plain), name) == default
    assert whole.from_request(changed) == whole(num_inference_steps=2, **{name: other}) != whole.from_request(plain)
    assert (step.from_request(changed) != step.from_request(plain)) == splits_steps


def test_a_record_keeps_its_key_and_an_output_counts_after_admission():
    scheduler, requests = make_scheduler(max_num_seqs=2), [make_request(name) for name in "abc"]
    requests[0].batch_compatibility_key = requests[1].batch_compatibility_key = ("same", [1])
    for request in requests:
        scheduler.add_request(request)
    record = scheduler.get_request_state("a")
    assert record.sampling_params_key == StepBatchSamplingParamsKey(condition_key=("same", (1,)))
    output = scheduler.schedule()
    assert (output.scheduled_request_ids, output.num_running_reqs, output.num_waiting_reqs) == (["a", "b"], 2, 1)
    assert NewRequestData.from_state(record).req is requests[0]


def test_output_envelopes():
    request = make_request("a")
    validate_new_request_data_identity(NewRequestData("a", request, DiffusionKVMetadata("a", 1, ())))
    for bad in (NewRequestData("b", request), NewRequestData("a", request, DiffusionKVMetadata("b", 1, ()))):
        with pytest.raises(ValueError, match="different ids"):
            validate_new_request_data_identity(bad)
    assert CachedRequestData.make_empty().request_ids is not CachedRequestData.make_empty().request_ids
    output = DiffusionSchedulerOutput(0, [NewRequestData("a", request)], CachedRequestData(["b"]), set(), 2, 0)
    assert (output.scheduled_request_ids, output.num_scheduled_reqs, output.is_empty) == (["a", "b"], 2, False)
    output.kv_transfer_request_ids = {"load"}
    assert output.has_sync_kv_loads
    output.kv_required_request_ids = set()
    assert not output.has_sync_kv_loads


@pytest.fixture
def lender_and_borrower():
    lender = queued(make_request("source", 1, prefixes=[[(b"p", 40)]]))
    run(lender, 1)
    borrower = make_scheduler(max_num_seqs=1, pin_on_sender=lambda sender, hashes: lender.allocator.pin(hashes))
    request = make_request("a", 3, prefixes=[[(b"p", 40)]])
    request.kv_sender_info = {"replica": 0}
    return lender, borrower, request


def test_the_pool_shrinks_only_while_a_request_that_needs_room_runs():
    scheduler = queued(make_request("a", 9, prefixes=[[(b"a", 40)]]))
    run(scheduler, 1)
    scheduler.add_request(make_request("b", 2, prefixes=[[(b"b", 20)]]), needs_room=True)
    outputs = []
    for _ in range(4):
        outputs.append(scheduler.schedule())
        answer(scheduler, outputs[-1])
    assert [output.scheduled_request_ids for output in outputs] == [["b"], ["b"], ["a"], ["a"]]
    assert [output.kv_pool_pages for output in outputs] == [2, None, 8, None]
    assert outputs[0].preempted_req_ids == {"a"}
    assert outputs[2].scheduled_new_reqs[0].diffusion_kv_metadata.sequences[0].cached_prefix_len == 0


def test_the_pool_grows_for_a_long_prefix_up_to_its_limit():
    scheduler = make_scheduler(pages=4, max_pages=6)
    scheduler.add_request(make_request("too long", prefixes=[[(b"p", 7 * PAGE)]]))
    assert (
        "needs 7 K/V pages of 16 tokens and gpu_memory_utilization leaves room for 6"
        in scheduler.get_request_state("too long").error
    )
    scheduler.add_request(make_request("long", prefixes=[[(b"p", 6 * PAGE)]]))
    assert scheduler.schedule().kv_pool_pages == 6


@pytest.mark.parametrize(("max_pages", "pages", "is_evicted"), [(99, 42, False), (40, 40, True)])
def test_a_grown_pool_keeps_its_size_while_short_jobs_pass(max_pages, pages, is_evicted):
    scheduler = make_scheduler(max_pages=max_pages, max_num_seqs=1)
    scheduler.add_request(make_request("l", 9, prefixes=[[(b"l", 40 * PAGE)]]))
    run(scheduler, 1)
    scheduler.add_request(make_request("s", 2, prefixes=[[(b"s", 20)]]))
    for expected in "ssl":
        output = scheduler.schedule()
        answer(scheduler, output)
        assert (output.scheduled_request_ids, output.kv_pool_pages) == ([expected], None)
    assert (scheduler.allocator.num_pages, bool(output.scheduled_new_reqs)) == (pages, is_evicted)


def test_the_pool_does_not_grow_into_a_running_decode_and_holds_up_nobody_who_fits():
    scheduler = make_scheduler()
    scheduler.add_request(make_request("large", 1, prefixes=[[(b"p", 20)]]), needs_room=True)
    last_step = scheduler.schedule()
    scheduler.update_from_output(last_step, RunnerOutput("large", 1))
    scheduler.release_pages(["large"])
    scheduler.add_request(make_request("a", 2, prefixes=[[(b"a", 20)]]))
    scheduler.add_request(make_request("b", 1, prefixes=[[(b"b", 60)]]))
    assert (run(scheduler, 3), scheduler.allocator.num_pages) == (["a", "a", ""], 2)
    scheduler.update_from_decode(last_step.step_id, RunnerOutput("large", 1, True, DiffusionOutput()))
    assert (run(scheduler, 1), scheduler.allocator.num_pages) == (["b"], 8)


def test_a_pool_is_not_replaced_while_another_replica_copies_from_it(lender_and_borrower):
    lender, borrower, request = lender_and_borrower
    borrower.add_request(request)
    copying = borrower.schedule()
    lender.add_request(make_request("b", 1), needs_room=True)
    assert (run(lender, 1), lender.allocator.num_pages) == ([""], 8)
    answer(borrower, copying, dict.fromkeys(copying.kv_transfer_request_ids, True))
    assert (run(lender, 1), lender.allocator.num_pages) == (["b"], 1)


def test_a_load_pins_the_sender_until_it_ends(lender_and_borrower):
    lender, borrower, request = lender_and_borrower
    borrower.add_request(request)
    output = borrower.schedule()
    (load,) = output.kv_connector_metadata.loads
    sequence = output.scheduled_new_reqs[0].diffusion_kv_metadata.sequences[0]
    assert output.kv_transfer_request_ids == output.kv_required_request_ids == {load.load_id}
    assert (sequence.cached_prefix_len, sequence.num_computed_tokens, load.target_pages) == (
        0,
        40,
        sequence.block_ids[0],
    )
    assert (lender.allocator.num_held, borrower.preempt_request("a")) == (3, False)
    answer(borrower, output, {load.load_id: True})
    assert lender.allocator.num_held == 0
    run(borrower, 2)
    assert borrower.schedule().kv_finished_request_ids == {load.load_id}


def test_a_pin_expires_without_the_borrower_whose_own_pages_stay_until_it_answers(lender_and_borrower):
    lender, borrower, request = lender_and_borrower
    borrower.add_request(request)
    (load,) = borrower.schedule().kv_connector_metadata.loads
    assert borrower.transfers.deadline == load.deadline
    borrower.transfers.expire(load.deadline - 0.001)
    assert lender.allocator.num_held == 3
    borrower.transfers.expire(load.deadline)
    assert (lender.allocator.num_held, borrower.transfers.deadline) == (0, float("inf"))
    assert borrower.transfers.is_loading(borrower.get_request_state("a").allocation)
    assert borrower.transfers.end({load.load_id: False}) == 0
    assert not borrower.transfers.in_flight


def test_a_sender_with_nothing_to_lend_is_not_opened(lender_and_borrower):
    lender, borrower, request = lender_and_borrower
    lender.allocator.reset_prefix_cache()
    borrower.add_request(make_request("running", 1))
    borrower.add_request(request)
    output = borrower.schedule()
    assert (output.kv_prefetch_job, output.kv_transfer_request_ids) == (None, set())


def test_a_request_aborted_during_its_prefetch_drains(lender_and_borrower):
    lender, borrower, request = lender_and_borrower
    borrower.add_request(make_request("running", 1))
    borrower.add_request(request)
    output = borrower.schedule()
    (load,) = output.kv_prefetch_connector_metadata.loads
    assert output.kv_prefetch_job == {"request_id": "a", "kv_sender_info": {"replica": 0}}
    assert output.kv_prefetch_request_ids == output.kv_transfer_request_ids == {load.load_id}
    assert not output.has_sync_kv_loads
    assert borrower.get_request_state("a").status is Status.WAITING
    answer(borrower, output)

    borrower.finish_requests("a", Status.FINISHED_ABORTED)
    assert borrower.pop_finished() == {"a"}
    borrower.pop_request_state("a")
    assert (borrower.allocator.num_held, lender.allocator.num_held) == (3, 3)
    with pytest.raises(ValueError, match="in use"):
        borrower.add_request(make_request("a"))
    poll = borrower.poll_output()
    assert (poll.kv_poll_only, poll.is_empty) == (True, False)
    answer(borrower, poll, {load.load_id: False})
    assert (borrower.allocator.num_held, lender.allocator.num_held) == (0, 0)
    assert borrower.schedule().step_id == output.step_id + 1
