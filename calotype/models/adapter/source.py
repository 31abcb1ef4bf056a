"""What a pipeline's `__call__` takes and gives, read from its source so that nothing has to be imported."""

import ast
import dataclasses
import functools
import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from calotype.outputs import MediaKind

OUTPUT_FIELDS: dict[str, MediaKind] = {
    "images": "images",
    "image": "images",
    "prediction": "images",
    "frames": "frames",
    "video": "frames",
    "videos": "frames",
    "audios": "audios",
}
CALLBACKS = ("callback_on_step_end", "callback")

_PICTURE_TYPES = re.compile("Image|MaskInput")
_EDITS = re.compile("Img2Img|Inpaint|Fill")
_LIST_TYPES = re.compile(r"(?i)list|sequence|Input\b|^Any$")  # diffusers' `PipelineImageInput` includes lists


@dataclass(frozen=True)
class Signature:
    """`types` has each parameter's annotation as written. Only a loaded pipeline knows its `defaults`.

    `preprocessed` names those that go to an image processor, whatever their annotations say.
    `supplied` names those that the pipeline lacks and the adapter carries out.
    `renamed` has the pipeline's own name for any that callers know by another.
    """

    pipeline: str
    types: dict[str, str]
    required: list[str]
    output_field: str | None
    has_progress_bar: bool
    color_format: str
    defaults: dict[str, Any] = field(default_factory=dict)
    preprocessed: list[str] = field(default_factory=list)
    supplied: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)

    def supplying(self, name: str, annotation: str, default: Any = None) -> Self:
        return dataclasses.replace(
            self,
            types=self.types | {name: annotation},
            defaults=self.defaults | {name: default},
            supplied=[*self.supplied, name],
        )

    def renaming(self, own: str, name: str) -> Self:
        types = {name if key == own else key: annotation for key, annotation in self.types.items()}
        required = [key for key in self.required if key != own]
        return dataclasses.replace(self, types=types, required=required, renamed=self.renamed | {name: own})

    @property
    def kind(self) -> MediaKind:
        return OUTPUT_FIELDS[self.output_field or "images"]

    @property
    def callback(self) -> str | None:
        return next((name for name in CALLBACKS if name in self.types), None)

    @property
    def reports_steps(self) -> bool:
        return self.callback is not None or self.has_progress_bar

    @property
    def may_pause(self) -> bool:
        """As far as can be told beforehand. PAG swaps the shared attention processors for as long as it runs."""
        return self.reports_steps and "pag_scale" not in self.types

    @property
    def frames_argument(self) -> str:
        names = ("num_frames", "frames", "video_length")
        return next((name for name in names if "int" in self.types.get(name, "")), names[0])

    @property
    def outputs_argument(self) -> str:
        if "batch_size" in self.types and not {"prompt", "image"} & self.types.keys():
            return "batch_size"
        return next((name for name in self.types if re.fullmatch(r"num_\w+_per_prompt", name)), "num_images_per_prompt")

    def takes_list(self, name: str) -> bool:
        return "list[" in self.types.get(name, "").lower()

    def takes_pictures(self, name: str) -> bool:
        if self.types[name] == "Any":
            return bool(re.search("(image|video|mask)s?$", name))
        return bool(_PICTURE_TYPES.search(self.types[name])) or name in self.preprocessed

    def takes_several(self, name: str) -> bool:
        """Whether this picture or tensor may be a list. An edit's would stand for several requests."""
        if name in ("image", "mask_image") and self.kind == "images" and _EDITS.search(self.pipeline):
            return False
        return bool(_LIST_TYPES.search(self.types[name]))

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
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    fields = {keyword.arg for n in calls if ast.unparse(n.func).endswith("Output") for keyword in n.keywords}
    preprocessed = {ast.unparse(n.args[0]) for n in calls if n.args and ast.unparse(n.func).endswith(".preprocess")}
    return Signature(
        pipeline,
        {p.arg: ast.unparse(p.annotation) if p.annotation else "Any" for p in parameters},
        [p.arg for p, default in zip(parameters, defaults, strict=True) if default is None],
        next((name for name in OUTPUT_FIELDS if name in fields), None),
        any(isinstance(node, ast.Attribute) and node.attr == "progress_bar" for node in nodes),
        "RGBA" if any(isinstance(node, ast.Constant) and node.value == "RGBA" for node in nodes) else "RGB",
        preprocessed=[p.arg for p in parameters if p.arg in preprocessed],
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


def stem_of(pipeline: str) -> str:
    """What the class names of a pipeline and of its siblings for other tasks begin with."""
    return re.sub("(ControlNet(Union)?)?(Img2Img|Inpaint(ing)?)?Pipeline$", "", pipeline)
