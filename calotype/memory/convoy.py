"""Several calls of a streamed encoder that share each layer's visit to the GPU.

Each call is the ordinary one for its own prompt, so its result is what it would be alone.
"""

import contextlib
from collections.abc import Callable, Iterable

import greenlet

Position = tuple[int, ...]


class _Member(greenlet.greenlet):
    position: Position = ()


def run_in_convoy(calls: Iterable[Callable[[], object]]) -> None:
    """Always advance the call that is furthest behind. One that fails just leaves."""
    members = [_Member(call) for call in calls]
    while members := [member for member in members if not member.dead]:
        with contextlib.suppress(Exception):
            min(members, key=lambda member: member.position).switch()


def wait_for_convoy(position: Position) -> None:
    """Returns once no other call is before `position`. Outside a convoy, that is at once."""
    member = greenlet.getcurrent()
    if isinstance(member, _Member) and member.parent is not None:
        member.position = position
        member.parent.switch()
