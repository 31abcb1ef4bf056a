"""A request's tokens as plain data. A planner states them once, and both the scheduler and the workers go by them."""

import math
from collections.abc import Hashable
from typing import Literal

from msgspec import Struct

Position = tuple[float, ...]
"""A token's place on each axis of the position code. Axes 0, 1 and 2 are frame, row and column."""


def argument_prefix(branch: int) -> str:
    """What the names of a guidance branch's arguments and encodings start with."""
    if branch < 2:
        return ("", "negative_")[branch]
    return f"branch{branch}_"


class Prompt(Struct, frozen=True, kw_only=True, array_like=True):
    """What a text encoder reads to make `length` embedded tokens. Equal prompts share one encoding.

    A planner that can tokenise gives `ids`, and `kept` is the range of those that are neither template nor padding.
    Otherwise it gives `text`. With `given`, the caller has passed the embedding and nothing is encoded.
    """

    length: int
    text: str = ""
    ids: tuple[int, ...] = ()
    kept: tuple[int, int] = (0, 0)
    layers: tuple[int, ...] = ()
    """The encoder's hidden states to use, if not the last."""
    sees_pictures: bool = False
    given: bool = False


class _Segment(Struct, frozen=True, kw_only=True, tag=True, array_like=True):
    """Neighbouring tokens that enter the transformer through the same input, or `stream`.

    The K/V of `stored` segments is computed once and kept in pages; they come first in a row. `clean` segments are
    modulated as at time 0. Neighbours with the same `span` attend to one another and to everything before them,
    and `span=None` is causal. Stored and other segments must not share a span.
    """

    origin: Position = (0, 0, 0)
    stream: str = "image"
    span: int | None = 0
    stored: bool = False
    clean: bool = False


class Text(_Segment, frozen=True, kw_only=True):
    """`length` tokens of the branch's embedded prompt, from `start` on. Each lies one `step` after the last.

    Causal text with its token `ids` shares pages with every prompt that begins alike.
    """

    length: int
    start: int = 0
    step: Position = (0, 0, 0)
    ids: tuple[int, ...] = ()
    stream: str = "text"


class Grid(_Segment, frozen=True, kw_only=True):
    """Tokens in a `shape` of (rows, columns) or (frames, rows, columns), `spacing` apart on axes 0, 1 and 2."""

    shape: tuple[int, ...]
    spacing: Position = (1, 1, 1)
    first_frame: int = 0

    @property
    def length(self) -> int:
        return math.prod(self.shape)


class Picture(Grid, frozen=True, kw_only=True):
    """The caller's picture number `index` of `argument`, after the VAE.

    `key` names its pixels, or is empty if it must not be cached. It is converted to `mode` and resized to a `size`
    of (height, width), each if given. To `fit` the grid it is then stretched, cropped at all edges, or filled up with
    its mirror image. A picture that is encoded in two ways needs another `label` for the second.
    """

    argument: str = "image"
    index: int = 0
    key: bytes = b""
    size: tuple[int, int] | None = None
    label: str = "reference"
    mode: str | None = "RGB"
    fit: Literal["stretch", "crop", "mirror"] = "stretch"

    @property
    def name(self) -> str:
        """Its name among the request's encodings."""
        if self.argument == "image":
            return f"{self.label}{self.index}"
        return f"{self.label}{self.index} of {self.argument}"


class History(Grid, frozen=True, kw_only=True):
    """Frames of the output that earlier chunks have finished."""


class Padding(Grid, frozen=True, kw_only=True):
    """Tokens without content, whose features the family supplies."""


class Source(Grid, frozen=True, kw_only=True):
    """The picture that the target repaints, without noise."""


class Repaint(Struct, frozen=True, kw_only=True):
    """A target starts from `picture`, noised to the level of `first_step`."""

    picture: Picture
    first_step: int
    keeps_unmasked: bool = False
    """Whether, after every step, the picture is put back wherever `mask_image` is black."""
    crop_padding: int | None = None
    """If given, only the white part of the mask and this many pixels around it are painted, at full size."""
    pastes: bool = False
    """Whether such a crop is pasted back into the caller's picture."""
    has_latents: bool = False
    """Whether the caller passed `latents`, which are then the start as they are."""
    samples: bool = True
    """Whether the picture's latents are drawn from the VAE's distribution. Otherwise they are its mean."""
    blends_tokens: bool = False
    """Whether the mask shrinks to one weight for each token. Otherwise each latent is either kept or not."""

    @property
    def reads_picture(self) -> bool:
        return self.keeps_unmasked or not self.has_latents


class Target(Grid, frozen=True, kw_only=True):
    """The latents that are being denoised.

    `keyframes` are pictures that a video must show. `crop` is the (left, top, right, bottom) of the pixels to keep.
    """

    repaint: Repaint | None = None
    keyframes: tuple[Picture, ...] = ()
    crop: tuple[int, int, int, int] | None = None


SegmentSpec = Text | Picture | History | Padding | Source | Target


class Context(Struct, frozen=True):
    """Tokens outside the row, whose K/V the cross-attention layers of `role` read from pages."""

    role: str
    segment: Text | Picture

    def id(self, branch: int) -> str:
        return f"{self.role}/{branch}"


class Branch(Struct, frozen=True, array_like=True):
    """One guidance branch: its row of `segments`, of which exactly one is the `Target`, and what they refer to.

    `pooled` is encoded to one vector that modulates the whole row. A video that is made chunk by chunk has a row
    for each of its `chunks`, and `segments` then has the whole video as its target. `salt` names whatever else the
    stored K/V depends on, such as an argument that the family adds to the times. `shown` has the pictures as
    the text encoder sees them, if that is not as the row has them.
    """

    prompt: Prompt | None
    segments: tuple[SegmentSpec, ...]
    contexts: tuple[Context, ...] = ()
    pooled: Prompt | None = None
    chunks: tuple[tuple[SegmentSpec, ...], ...] = ()
    salt: str = ""
    shown: tuple[Picture, ...] = ()

    @property
    def target(self) -> Target:
        return next(segment for segment in self.segments if isinstance(segment, Target))

    @property
    def pictures(self) -> list[Picture]:
        return [segment for segment in self.segments if isinstance(segment, Picture)]

    @property
    def plain_prompt(self) -> Prompt | None:
        """The prompt, if an encoder has to read it and needs nothing else for that."""
        return None if self.prompt is None or self.prompt.given or self.seen_pictures else self.prompt

    @property
    def seen_pictures(self) -> list[Picture]:
        """Those that the text encoder reads beside the prompt."""
        if self.prompt is None or not self.prompt.sees_pictures:
            return []
        return list(self.shown) or self.pictures

    def content_of(self, segment: SegmentSpec) -> Hashable:
        """What a segment's features are made from, or something false if that cannot be named."""
        if isinstance(segment, Picture):
            return segment.key
        if not isinstance(segment, Text) or self.prompt is None or self.prompt.given:
            return None
        if not all(picture.key for picture in self.seen_pictures):
            return None
        return self.prompt, tuple(self.seen_pictures)
