"""A program written against a release keeps working. Nothing in a release's folder is ever edited."""

import json
from pathlib import Path

import pytest

from tests.released.surface import breaks, still_callable

RELEASES = sorted(Path(__file__).parent.glob("v*/surface.json"))


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.parent.name)
def test_everything_that_was_released_is_still_offered(path):
    assert list(breaks(json.loads(path.read_text()))) == []


def test_each_kind_of_break_is_found():
    released = {
        "names": {"calotype:Server": {}, "calotype:Job": {"pause": "self", "result": "self seconds="}},
        "flags": {"generate": ["-o", "--colour", "--dtype=int4"]},
        "routes": {"GET /v0": [], "POST /v1/images/edits": ["prompt", "brush"]},
    }
    assert list(breaks(released)) == [
        "calotype:Server is gone",
        "calotype:Job.pause is gone",
        "calotype:Job.result took (self seconds=) and now takes (self timeout=)",
        "calotype generate --colour is gone",
        "calotype generate --dtype=int4 is gone",
        "GET /v0 is gone",
        "POST /v1/images/edits no longer takes brush",
    ]


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b= d= * c= e= **", True),
        ("a= b= c= **", True),
        ("a b * c= **", False),
        ("b= a * c= **", False),
        ("a * b= c= **", False),
        ("a b= * c= d **", False),
        ("a b= * c=", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, fits):
    assert still_callable("a b= * c= **", new) is fits
