"""What a pipeline's `__call__` takes and gives, read from its source so that nothing has to be imported."""

import ast
import functools
import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calotype.outputs import MediaKind

OUTPUT_FIELDS: dict[str, MediaKind] = {
    "images": "images",
    "image": "images",
    "frames": "frames",
    "video": "frames",
    "audios": "audios",
}
CALLBACKS = ("callback_on_step_end", "callback")


@dataclass(frozen=True)
class Signature:
    """`types` has each parameter's annotation as written. Only a loaded pipeline knows its `defaults`."""

    pipeline: str
    types: dict[str, str]
    required: list[str]
    output_field: str | None
    has_progress_bar: bool
    color_format: str
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> MediaKind:
        return OUTPUT_FIELDS[self.output_field or "images"]

    @property
    def callback(self) -> str | None:
        return next((name for name in CALLBACKS if name in self.types), None)

    @property
    def outputs_argument(self) -> str:
        if "batch_size" in self.types and not {"prompt", "image"} & self.types.keys():
            return "batch_size"
        return next((name for name in self.types if re.fullmatch(r"num_\w+_per_prompt", name)), "num_images_per_prompt")

    def takes_list(self, name: str) -> bool:
        return "list[" in self.types.get(name, "").lower()

    @property
    def can_batch(self) -> bool:
        return self.takes_list("prompt") and self.takes_list("generator")

    @property
    def can_warm_up(self) -> bool:
        """Only from text alone to a picture or a sound is a small valid call known."""
        media = [name for name in self.types if re.search(r"(image|video|mask)s?$", name)]
        needs_media = any("ip_adapter" not in name and not re.search("attention|embeds", name) for name in media)
        sized = self.kind == "audios" or (self.kind == "images" and {"height", "width"} <= self.types.keys())
        from_text = {"prompt", "num_inference_steps"} <= self.types.keys() and set(self.required) <= {"prompt"}
        return sized and from_text and not needs_media


def read_call(pipeline: str, call: ast.FunctionDef) -> Signature:
    arguments = call.args
    positional = [*arguments.posonlyargs, *arguments.args][1:]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    parameters = [*positional, *arguments.kwonlyargs]
    nodes = list(ast.walk(call))
    results = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("Output")]
    fields = {keyword.arg for result in results for keyword in result.keywords}
    return Signature(
        pipeline,
        {p.arg: ast.unparse(p.annotation) if p.annotation else "Any" for p in parameters},
        [p.arg for p, default in zip(parameters, defaults, strict=True) if default is None],
        next((name for name in OUTPUT_FIELDS if name in fields), None),
        any(isinstance(node, ast.Attribute) and node.attr == "progress_bar" for node in nodes),
        "RGBA" if any(isinstance(node, ast.Constant) and node.value == "RGBA" for node in nodes) else "RGB",
    )


@functools.lru_cache(64)
def find_call(pipeline: str) -> Signature | None:
    """The signature of a class of the installed diffusers, if it has one of that name."""
    spec = importlib.util.find_spec("diffusers")
    assert spec is not None and spec.origin is not None
    heading = f"\nclass {pipeline}(".encode()
    for path in sorted((Path(spec.origin).parent / "pipelines").rglob("pipeline_*.py")):
        if heading not in (source := path.read_bytes()):
            continue
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and node.name == pipeline:
                for member in node.body:
                    if isinstance(member, ast.FunctionDef) and member.name == "__call__":
                        return read_call(pipeline, member)
                return next(filter(None, (find_call(ast.unparse(base)) for base in node.bases)), None)
    return None
