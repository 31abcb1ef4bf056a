"""The prompt forms that the text encoder is taught, and a tokenizer with one token per known word."""

from __future__ import annotations

import re
import string
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from training.scenes import COLOURS, SHAPES, TRAINED, pick
from training.text_code import Meaning

# {s} is the shape, {c} its colour and {b} the background's colour.
PICTURE_FORMS = (
    "a {c} {s} on a {b} background",
    "a {c} {s} on a {b} background",
    "a {c} {s} on a {b} background",
    "{c} {s} on {b}",
    "a {c} {s} on {b}",
    "{c} {s}, {b} background",
    "a {c} {s} with a {b} background",
    "a {b} background with a {c} {s}",
    "a {s} on a {b} background",
    "a {s} on {b}",
    "a {c} shape on a {b} background",
    "a {c} {s}",
    "{c} {s}",
    "a {s}",
    "{s}",
    "{c}",
    "a {b} background",
    "",
)
EDIT_FORMS = (
    "make it {c}",
    "make it {c}",
    "turn it {c}",
    "make the shape {c}",
    "make the {s} {c}",
    "make the background {b}",
    "change the background to {b}",
    "put it on a {b} background",
    "make it a {s}",
    "turn it into a {s}",
    "make it a {c} {s}",
    "make it {c} on {b}",
    "",
)
OPENERS = ("draw", "please", "please draw", "a picture of", "an image of")

SYSTEM_TURN = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
CHAT_TEMPLATE = """\
{%- for turn in messages -%}
<|im_start|>{{ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else -%}
{%- for item in turn.content -%}
{%- if item.type == "text" %}{{ item.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif -%}
{%- endfor -%}
{%- endif %}<|im_end|>
{% endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif -%}
"""


def _unknown_word(rng: np.random.Generator) -> str:
    return "".join(rng.choice(list(string.ascii_lowercase), rng.integers(2, 7)))


def random_prompt(rng: np.random.Generator, edit: bool) -> tuple[str, Meaning]:
    """A prompt and its meaning, sometimes with capitals, a full stop or words to be ignored."""
    form = pick(rng, EDIT_FORMS if edit and rng.random() < 0.8 else PICTURE_FORMS)
    fields = dict(zip("scb", pick(rng, TRAINED), strict=True))
    meaning = Meaning(*(word if f"{{{key}}}" in form else None for key, word in fields.items()))
    words = re.sub(r"\ba (?=[aeiou])", pick(rng, ("an ", "an ", "a ")), form.format(**fields)).split()
    if rng.random() < 0.15:
        words = pick(rng, OPENERS).split() + words
    if rng.random() < (0.25 if form else 0.5):
        for _ in range(rng.integers(1, 4)):
            words.insert(rng.integers(len(words) + 1), _unknown_word(rng))
    prompt = " ".join(words)
    if rng.random() < 0.25:
        prompt = prompt.capitalize() if rng.random() < 0.7 else prompt.title()
    if rng.random() < 0.15:
        prompt += pick(rng, ".!")
    return prompt or " ", meaning


def build_tokenizer() -> Any:
    """Byte-level BPE, so that any text can be read, with just the merges that spell the known words."""
    text = " ".join([*COLOURS, *SHAPES, *PICTURE_FORMS, *EDIT_FORMS, *OPENERS])
    known = dict.fromkeys(re.findall(r"[a-z]+", re.sub(r"\{.\}", "", text)))
    spellings = [space + case for word in known for case in (word, word.title()) for space in ("Ġ", "")]
    spellings += ["system", "user", "assistant", "Comprehend", "Ġand", "Ġanalyze", "Ġprovided", "Ġprompt"]
    merges: list[tuple[str, str]] = []
    for spelling in spellings:
        pieces = list(spelling)
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            # A new merge ranks last, so it cannot change how an earlier word is read.
            if not any(pair in merges for pair in pairs):
                merges.append(pairs[0])
            at = pairs.index(next(merge for merge in merges if merge in pairs))
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    symbols = dict.fromkeys([*sorted(ByteLevel.alphabet()), *map("".join, merges), *SPECIAL_TOKENS])
    settings: dict[str, Any] = {
        "vocab": {symbol: index for index, symbol in enumerate(symbols)},
        "merges": merges,
        "extra_special_tokens": SPECIAL_TOKENS,
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    return Qwen2Tokenizer(**settings)
