"""The bound on waiting: the oldest request gets a turn, whatever is ahead of it in the queue."""

from calotype.scheduler.allocator import PageAllocator
from calotype.scheduler.state import DiffusionRequestStatus, SchedulerRequestState

AGEING_RATIO = 8
"""The oldest request gets its turn once others have computed this many times the tokens that the turn costs."""


def steps_owed(oldest: SchedulerRequestState, waited: int, allocator: PageAllocator) -> int:
    """The length of the turn that is due to it, if any, now that others have computed `waited` tokens since it ran.

    While it holds its pages, a turn is one step. Otherwise it costs its own prefix and those that it displaces. Such a
    turn comes that much later, and lasts until its steps have cost as much as its prefix did.
    """
    if oldest.status is DiffusionRequestStatus.RUNNING or waited < AGEING_RATIO * oldest.cycle_work:
        return 0
    displaced = allocator.refill_displaced_by(oldest)
    own = oldest.refill_work if displaced or not oldest.installed else 0
    if waited < AGEING_RATIO * (oldest.cycle_work + own + displaced):
        return 0
    return 1 + own // oldest.cycle_work
