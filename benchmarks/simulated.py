"""One request through the real engine on a simulated GPU, counted: memory, kernels, bytes and waits.

MODEL is a checkpoint's folder, of which only the configs and the tokenizer are read, or one of these names:
{names}

The request has a prompt and four steps unless --request says otherwise. Nothing is computed and nothing is timed.
The last line is JSON, and the exit status is 1 if the request failed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from PIL import Image

import calotype
from calotype.bench.report import table
from calotype.cli.options import positive_integer, positive_number
from calotype.config import unknown_name
from calotype.errors import describe
from calotype.inputs.checkpoint import Checkpoint
from calotype.models.registry import planner_class
from tests.simgpu import published
from tests.simgpu.card import GIB, SIZE_VARIABLE, card, steady_step

Counts = dict[str, Any]

_USUAL_REQUEST = {"prompt": "a red fox in the snow", "num_inference_steps": 4}
_FIGURES = (
    "peak_gib",
    "predicted_peak_gib",
    "pool_gib",
    "offload",
    "streamed_blocks",
    "host_gib",
    "uploaded_gb_per_step",
    "step_over_slower_part",
    "kernels_per_step",
    "launches_per_step",
    "unfused_in_blocks",
    "host_waits_per_step",
    "memory_bound_gb_per_step",
    "gemm_tflop_per_step",
    "fp8_share_of_gemm",
    "attention_tflop_per_step",
)


@contextlib.contextmanager
def simulated_engine(folder: Path, gpu_gb: float = 80, **options: Any) -> Iterator[calotype.Client]:
    """A client whose workers have the dimensions of the checkpoint in `folder`, on simulated GPUs."""
    own_options = {"device": "cuda", "diffusion_model_runner_cls": "tests.simgpu.runners.ShapesOnly"}
    if planner_class(Checkpoint(folder).pipeline, options.get("family")).supports_step_execution:
        own_options["load_format"] = "random"
    with tempfile.TemporaryDirectory() as cache:  # so that no simulated timing is remembered
        with mock.patch.dict(os.environ, {SIZE_VARIABLE: str(gpu_gb), "XDG_CACHE_HOME": cache}):
            client = calotype.Client(folder, **own_options | options)
        with client:
            yield client


def count_request(client: calotype.Client, **request: Any) -> Counts:
    """The counts of the first worker."""
    client.collective_rpc("take_report")
    error = None
    try:
        client.generate(**_USUAL_REQUEST | request)
    except calotype.CalotypeError as failure:
        error = describe(failure)
    report = client.collective_rpc("take_report")[0]
    counts = _counts(error, report)
    if counts["steps_begun"] and (plan := report["plan"]).get("budget_bytes"):
        counts["offload"] = plan["offload"]
        counts["streamed_blocks"] = plan["streamed_blocks"]
        counts["predicted_peak_gib"] = round(plan["predicted_peak_bytes"] / GIB, 2)
        counts["host_gib"] = round(plan["weights_on_host_bytes"] / GIB, 2)
    pool_bytes = report["pool_bytes"] if error is None else client.collective_rpc("pool_bytes")[0]
    return counts | {"pool_gib": round(pool_bytes / GIB, 2), "attention_backend": client.stats()["attention_backend"]}


def count_peer(folder: Path, gpu_gb: float, **request: Any) -> Counts:
    """The same for stock diffusers. This process stays on the simulated GPU for good."""
    import diffusers
    import torch

    from calotype.bench.stock import ModularAsPlain
    from tests.simgpu import runtime

    os.environ[SIZE_VARIABLE] = str(gpu_gb)
    runtime.install(values=False)

    def mark_step(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        card.mark("step" if step + 1 < pipeline.num_timesteps else "decode")
        return tensors

    def mark_forward(pipeline: Any) -> Callable[..., None]:
        begun = {0}

        def mark(*_: object) -> None:
            if (step := pipeline.scheduler.step_index or 0) not in begun:
                begun.add(step)
                card.mark("step")

        return mark

    error = None
    try:
        pipeline = _blank_pipeline(Checkpoint(folder))
        arguments = _USUAL_REQUEST | request
        if "image" in request and type(pipeline).__name__ == "WanPipeline":
            pipeline = diffusers.WanImageToVideoPipeline(**pipeline.components, expand_timesteps=True)
        if arguments.pop("vae_tiling", False):
            pipeline.vae.enable_tiling()
        generator = torch.Generator().manual_seed(arguments.pop("seed", 0))
        card.take_report()
        card.mark("step")
        with torch.inference_mode():  # outside it, autograd takes SDPA apart before the simulator sees it
            if isinstance(pipeline, ModularAsPlain):  # which takes no callback
                pipeline.transformer.register_forward_pre_hook(mark_forward(pipeline))
                pipeline.vae.decoder.register_forward_pre_hook(lambda *_: card.mark("decode"))
            else:
                arguments["callback_on_step_end"] = mark_step
            pipeline(generator=generator, **arguments)
    except Exception as failure:  # it is diffusers' result, whatever it is
        error = describe(failure)
    return _counts(error, card.take_report())


def _blank_pipeline(checkpoint: Checkpoint) -> Any:
    import diffusers
    import torch

    from calotype.bench.stock import component_dtypes, load_pipeline
    from tests.simgpu.runners import blank_model

    diffusers.logging.disable_progress_bar()
    dtypes = component_dtypes(checkpoint, torch.bfloat16)
    models = {
        name: blank_model(checkpoint, name, dtypes.get(name, torch.bfloat16), torch.device("cuda", 0))
        for name in checkpoint.index
        if checkpoint.has(name) and (checkpoint.path / name / "config.json").exists()
    }
    pipeline = load_pipeline(checkpoint.path, **models)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _counts(error: str | None, report: dict[str, Any] | None = None) -> Counts:
    counts: Counts = {"ok": error is None, "error": error, "steps_begun": 0} | dict.fromkeys(_FIGURES)
    if report is not None:
        counts["peak_gib"] = round(report["peak_bytes"] / GIB, 2)
        counts["races"] = report["races"]
        counts["steps_begun"] = sum(stage["stage"] == "step" for stage in report["stages"])
        if error is None and counts["steps_begun"]:
            counts |= steady_step(report["stages"])
    return counts


def _write_model(model: str, folder: Path) -> None:
    if not Path(model).is_dir():
        if model not in published.MODELS:
            raise unknown_name("folder or model", model, published.MODELS)
        published.write_published(model, folder)
        return
    index = Checkpoint(model).index
    published.copy_without_weights(model, folder)
    if "tokenizer" in index and not (folder / "tokenizer" / "tokenizer.json").exists():
        from calotype.bench.components import qwen_tokenizer, t5_tokenizer

        print(f"{model} has no tokenizer/tokenizer.json, so a small vocabulary stands in", file=sys.stderr)
        shutil.rmtree(folder / "tokenizer", ignore_errors=True)
        tokenizer = t5_tokenizer(512) if "T5" in index["tokenizer"][1] else qwen_tokenizer()
        tokenizer.save_pretrained(folder / "tokenizer")


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def _parse_arguments() -> argparse.Namespace:
    description = __doc__.format(names=", ".join(published.MODELS))
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--gpu-gb", type=positive_number, default=80, metavar="N", help="as advertised (default: 80)")
    parser.add_argument("--options", type=_json_object, default={}, metavar="JSON", help="options of the engine")
    parser.add_argument("--request", type=_json_object, default={}, metavar="JSON", help="arguments of the request")
    parser.add_argument("--references", type=positive_integer, metavar="N", help="add N 1024 px pictures as `image`")
    parser.add_argument("--peer", action="store_true", help="count stock diffusers too")
    parser.add_argument("--peer-gb", type=positive_number, metavar="N", help="a larger card for it, if it does not fit")
    return parser.parse_args()


def main() -> int:
    args = _parse_arguments()
    request = dict(args.request)
    if args.references:
        pictures = [Image.new("RGB", (1024, 1024), (shade, 0, 0)) for shade in range(args.references)]
        request["image"] = pictures if len(pictures) > 1 else pictures[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        try:
            _write_model(args.model, folder)
            with simulated_engine(folder, args.gpu_gb, **args.options) as client:
                counts = count_request(client, **request)
        except calotype.CalotypeError as error:
            counts = _counts(describe(error).replace(str(folder), args.model))
        contenders = {"calotype": counts}
        if args.peer and folder.exists():
            contenders["diffusers"] = counts["peer"] = count_peer(folder, args.peer_gb or args.gpu_gb, **request)
    print(f"{args.model} on a simulated {args.gpu_gb:g} GB GPU\n")
    print(table([{"": key} | {name: own[key] for name, own in contenders.items()} for key in ("ok", *_FIGURES)]))
    print(json.dumps(counts))
    return 0 if counts["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
