"""What the bound on waiting costs when the pool is short."""

from hypothesis import given, settings
from hypothesis import strategies as st

from calotype.scheduler.ageing import AGEING_RATIO
from tests.scheduler.test_scheduler import PAGE, answer, make_request, make_scheduler


def run_to_the_end(scheduler, requests):
    """All tokens computed, and for each request those that were computed before each of its steps."""
    for request in requests:
        scheduler.add_request(request)
    plans = {request.request_id: request.plan for request in requests}
    clocks = {name: [] for name in plans}
    work = 0
    while scheduler.has_requests():
        output = scheduler.schedule()
        for name in output.scheduled_request_ids:
            clocks[name].append(work)
        for new in output.scheduled_new_reqs:
            (sequence,) = new.diffusion_kv_metadata.sequences
            missing = sequence.prefix_len - sequence.cached_prefix_len
            work += missing + plans[new.request_id].encode_tokens * missing // sequence.prefix_len
        work += sum(plans[name].step_tokens for name in output.scheduled_request_ids)
        answer(scheduler, output)
    return work, clocks


def edit(name, steps, tokens, pages, encode=0, priority=0):
    return make_request(name, steps, tokens, [[(name.encode(), pages * PAGE)]], encode=encode, priority=priority)


shapes = st.tuples(
    st.integers(1, 120), st.sampled_from([4, 16, 64, 300]), st.integers(1, 64), st.sampled_from([0, 500])
)


@settings(max_examples=150)
@given(st.lists(shapes, min_size=2, max_size=6), st.sampled_from([(64, 0), (80, 0), (16, 64)]), st.booleans())
def test_ageing_adds_at_most_a_quarter_to_the_work(shapes, pool, caches):
    requests = [edit(f"r{number}", *shape, priority=number) for number, shape in enumerate(shapes)]
    scheduler = make_scheduler(pages=pool[0], max_pages=pool[1], enable_prefix_caching=caches)
    work, _ = run_to_the_end(scheduler, requests)
    assert work <= 1.25 * sum(steps * tokens + pages * PAGE + encode for steps, tokens, pages, encode in shapes)


def test_a_request_that_must_evict_for_its_turn_still_gets_one_and_makes_it_worth_its_prefix():
    requests = [edit("old", 1000, 16, pages=8), edit("urgent", 1000, 64, pages=8, priority=1)]
    _, clocks = run_to_the_end(make_scheduler(pages=8), requests)
    prefix = 8 * PAGE
    old = [clock for clock in clocks["old"] if clock < clocks["urgent"][-1]]
    waits = [later - earlier for earlier, later in zip([0, *old], old, strict=False)]
    assert max(waits) <= AGEING_RATIO * (16 + 2 * prefix) + 64 + prefix + 16
    turns = sum(wait > 2 * prefix for wait in waits)
    assert turns > 20 and len(old) == turns * (1 + prefix // 16)


def test_with_room_for_both_later_turns_are_one_step_and_come_early():
    requests = [edit("old", 1000, 16, pages=8), edit("urgent", 100, 300, pages=8, priority=1)]
    _, clocks = run_to_the_end(make_scheduler(pages=16), requests)
    order = "".join(letter for _, letter in sorted((clock, name[0]) for name in clocks for clock in clocks[name]))
    assert order.startswith("u" * 4 + "o" * 9 + "uo" * 96)
