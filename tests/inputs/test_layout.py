"""Lengths and page hashes as they follow from segments. Two prefixes share pages only if their K/V must be equal."""

import pytest
from msgspec.structs import replace

from calotype.inputs.layout import lay_out_branches
from calotype.models import Branch, Context, Picture, Prompt, Target, Text

PAGE = 16
IDS = tuple(range(40))
PROMPT = Prompt(length=40, ids=IDS)
TEXT = Text(length=40, ids=IDS, span=None, stored=True)
PICTURE = Picture(shape=(3, 4), key=b"pixels", span=1, stored=True)
TARGET = Target(shape=(5, 6))
BRANCH = Branch(PROMPT, (TEXT, PICTURE, TARGET))


def sequence(branch):
    return lay_out_branches([branch], PAGE, salt=()).sequences[0]


def with_text(**changes):
    return replace(BRANCH, segments=(replace(TEXT, **changes), PICTURE, TARGET))


def test_stored_segments_are_the_prefix_and_the_rest_is_fresh():
    own = sequence(BRANCH)
    assert (own.prefix_len, own.target_len, len(own.block_hashes)) == (52, 30, 4)


@pytest.mark.parametrize(
    ("other", "shared_pages"),
    [
        (replace(BRANCH, segments=(TEXT, PICTURE, replace(TARGET, shape=(9, 9)))), 4),
        (replace(BRANCH, segments=(TEXT, replace(PICTURE, key=b"others"), TARGET)), 2),
        (replace(BRANCH, segments=(TEXT, replace(PICTURE, origin=(1, 0, 0)), TARGET)), 2),
        (with_text(ids=(*IDS[:20], 99, *IDS[21:])), 1),
        (with_text(origin=(3, 0, 0)), 0),
        (with_text(clean=True), 0),
        (replace(BRANCH, prompt=replace(PROMPT, layers=(3,))), 0),
        (replace(BRANCH, pooled=Prompt(length=1, text="a style")), 0),
        (replace(BRANCH, contexts=(Context("text", Text(length=40)),)), 0),
        (replace(BRANCH, salt="guidance 3"), 0),
    ],
)
def test_pages_are_shared_up_to_the_first_difference(other, shared_pages):
    same = [one == two for one, two in zip(sequence(BRANCH).block_hashes, sequence(other).block_hashes, strict=True)]
    assert same == [True] * shared_pages + [False] * (4 - shared_pages)


@pytest.mark.parametrize(
    "branch",
    [
        replace(BRANCH, prompt=Prompt(length=40, given=True)),
        replace(BRANCH, pooled=Prompt(length=1, given=True)),
        replace(BRANCH, segments=(TEXT, replace(PICTURE, key=b""), TARGET)),
        Branch(replace(PROMPT, sees_pictures=True), (TEXT, Picture(shape=(3, 4)), TARGET)),
        replace(BRANCH, contexts=(Context("picture", Picture(shape=(2, 2), label="clip")),)),
    ],
)
def test_pages_stay_private_if_anything_that_they_depend_on_has_no_name(branch):
    assert sequence(branch).block_hashes == ()


def test_two_pictures_need_indices_of_their_own():
    second = replace(PICTURE, key=b"others")
    with pytest.raises(ValueError, match="both have index 0 of image"):
        sequence(replace(BRANCH, segments=(PICTURE, second, TARGET)))
    assert len({PICTURE.name, replace(second, index=1).name, replace(second, argument="style").name}) == 3
