"""Everything that needs a real GPU, within ten minutes: the GPU tests, then the benchmarks, most telling first.

Each part runs in a process of its own and leaves a log, and summary.json is rewritten after each. The exit status
is 1 if a part fails, or if one of the first five misses its target or runs out of time.
`--only families` sets every native family against compiled diffusers, which needs far more than ten minutes.
Without a GPU every part is rehearsed on the CPU at a small size, which checks this script and measures nothing.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import attention, offload
from calotype.bench import harness, report
from calotype.bench.families import FAMILIES
from calotype.bench.workloads import Overrides
from calotype.cli.options import positive_number

_ROOT = Path(__file__).parent.parent
_LEAST_GAIN = 1.6
_LEAST_FP8_GAIN = 2.2
_MOST_KLEIN_SECONDS = 0.30  # on an H100
_FOUR_STEP_FAMILIES = ("flux2-klein", "flux2-klein-kv", "anyflow-far")
_MOST_OFFLOAD_COST = 1.15
_LEAST_SHARE_WITHOUT_PREFIX = 0.97
_LEAST_SHARE_WITH_PREFIX = 0.90
_SHORTEST_JUDGED_ROW = 4096  # below this, a launch costs the host more than the device


class Outcome(NamedTuple):
    """`misses` has a sentence for each target that was not met."""

    figures: Any
    misses: list[str]


def gpu_tests() -> Outcome:
    import pytest

    files = [f"tests/gpu/test_{name}.py" for name in ("engine", "memory", "attention", "handles")]
    status = int(pytest.main(["-v", "-m", "not full", "-p", "no:cacheprovider", *files]))
    if status:
        sys.exit(status)
    return Outcome(None, [])


def qwen_request() -> Outcome:
    result = _one_request("qwen-image-2.1", "diffusers", Overrides(sizes=[1024], steps=40, repeats=3))
    return Outcome(result, request_misses(result))


def fp8_request() -> Outcome:
    result = _one_request(
        "qwen-image-2.1", "diffusers", Overrides(sizes=[1024], steps=40, repeats=2), quantization="fp8"
    )
    return Outcome(result, request_misses(result, _LEAST_FP8_GAIN))


def offloaded_step() -> Outcome:
    rows = offload.compare()
    print(*rows, sep="\n")
    return Outcome(rows, offload_misses(rows))


def offload_misses(rows: list[dict[str, Any]]) -> list[str]:
    return [
        f"with {row['streamed blocks']} blocks streamed, a step takes {row['of the slower']:.2f}x the slower of its "
        f"copies and its arithmetic, above {_MOST_OFFLOAD_COST}x"
        for row in rows
        if row["of the slower"] > _MOST_OFFLOAD_COST
    ]


def request_misses(result: dict[str, Any], least: float = _LEAST_GAIN) -> list[str]:
    gain = _own_figures(result)["gains"]["diffusers"]["latency"]["gain"]
    return [] if gain >= least else [f"the request is {gain:.2f}x as fast as diffusers, below {least}x"]


def klein_request() -> Outcome:
    result = _one_request("flux2-klein", "diffusers", Overrides(sizes=[1024], steps=4, repeats=9))
    return Outcome(result, klein_misses(result))


def klein_misses(result: dict[str, Any]) -> list[str]:
    seconds = _own_figures(result)["mean_s"]
    if "H100" not in (result["machine"]["gpu"] or "") or seconds <= _MOST_KLEIN_SECONDS:
        return []
    return [f"the picture takes {seconds:.3f} s, above {_MOST_KLEIN_SECONDS:.2f} s"]


def family_request(family: str) -> Outcome:
    steps = 4 if family in _FOUR_STEP_FAMILIES else 20
    overrides = Overrides(sizes=[1024], steps=steps, repeats=3)
    if FAMILIES[family].workload == "video":
        overrides = Overrides(sizes=[512], frames=33, steps=steps, repeats=3)
    result = _one_request(family, "compiled", overrides)
    return Outcome(result, family_misses(result))


def family_misses(result: dict[str, Any]) -> list[str]:
    gain = _own_figures(result)["gains"]["compiled"]["latency"]
    if gain["verdict"] == "faster":
        return []
    return [f"the gain over compiled diffusers is {report.gain_cell(gain)}: {gain['verdict'] or 'no verdict'}"]


def _own_figures(result: dict[str, Any]) -> dict[str, Any]:
    (workload,) = result["workloads"].values()
    return workload["contenders"][harness.ENGINE]


def attention_rates() -> Outcome:
    rows = attention.compare(attention.set_up([]))
    print(report.table(rows))
    return Outcome(rows, attention_misses(rows))


def attention_misses(rows: list[dict[str, Any]]) -> list[str]:
    misses = []
    for row in rows:
        least = _LEAST_SHARE_WITH_PREFIX if row["prefix"] else _LEAST_SHARE_WITHOUT_PREFIX
        if row["queries"] >= _SHORTEST_JUDGED_ROW and row["share of SDPA"] < least:
            misses.append(
                f"{row['queries']} queries with a prefix of {row['prefix']} reach {row['share of SDPA']:.1%} "
                f"of the best SDPA backend, below {least:.0%}"
            )
    return misses


def wan_request() -> Outcome:
    overrides = Overrides(sizes=[640], frames=81, steps=4, repeats=1)  # as many tokens as 480p
    return Outcome(_one_request("wan", "diffusers", overrides), [])


def tile_sweep() -> Outcome:
    rows = attention.sweep(attention.set_up([]))
    print(report.table(rows))
    return Outcome(rows, [])


def compiled_peer() -> Outcome:
    overrides = Overrides(sizes=[1024], steps=40, repeats=1)
    return Outcome(_one_request("qwen-image-2.1", "compiled", overrides), [])


def _one_request(family: str, peer: str, overrides: Overrides, **options: Any) -> dict[str, Any]:
    model = f"random:{family}"
    if not torch.cuda.is_available():
        model = f"bench:{family}"
        overrides = Overrides(sizes=[64], frames=overrides.frames and 5, steps=2, repeats=1)
    workload = FAMILIES[family].workload
    result = harness.benchmark(model, options, [workload], [peer], overrides, print, one_at_a_time=True)
    print(report.as_text(result))
    return result


class Part(NamedTuple):
    """`share` is the most that it may take of the whole time, so that one that hangs leaves some for the rest."""

    run: Callable[[], Outcome]
    share: float
    required: bool


PARTS = {
    "tests": Part(gpu_tests, 0.5, required=True),
    "qwen": Part(qwen_request, 0.38, required=True),
    "attention": Part(attention_rates, 0.12, required=True),
    "fp8": Part(fp8_request, 0.3, required=True),
    "offload": Part(offloaded_step, 0.25, required=True),
    "klein": Part(klein_request, 0.2, required=False),
    "wan": Part(wan_request, 0.3, required=False),
    "tiles": Part(tile_sweep, 0.2, required=False),
    "compiled": Part(compiled_peer, 0.4, required=False),
}
FAMILY_PARTS = {
    f"family-{family}": Part(functools.partial(family_request, family), 0.25, required=True) for family in FAMILIES
}
_ALL_PARTS = PARTS | FAMILY_PARTS


def _supervise(name: str, folder: Path, seconds: float, on_gpu: bool) -> dict[str, Any]:
    """Run a part in a process of its own, for at most `seconds`."""
    if seconds <= 0:
        return {"status": "out of time"}
    result = folder / f"{name}.json"
    result.unlink(missing_ok=True)
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_check", "--output", str(folder), "--part", name]
    with (folder / f"{name}.log").open("w") as log:
        child = subprocess.Popen(command, cwd=_ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        return {"status": "out of time"}
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if child.returncode:
        return {"status": "failed"}
    if not on_gpu:
        return {"status": "rehearsed"}
    misses = json.loads(result.read_text())["misses"]
    return {"status": "missed", "misses": misses} if misses else {"status": "passed"}


def check(names: list[str], folder: Path, minutes: float) -> bool:
    on_gpu = torch.cuda.is_available()
    deadline = time.monotonic() + 60 * minutes
    device = torch.cuda.get_device_name() if on_gpu else "no GPU, so this is a rehearsal that measures nothing"
    summary: dict[str, Any] = {"device": device, "machine": harness.describe_machine(), "parts": {}}
    print(f"{device}\nLogs and figures go to {folder}", flush=True)
    passed = True
    for name in names:
        started = time.monotonic()
        entry = _supervise(name, folder, min(deadline - started, 60 * minutes * _ALL_PARTS[name].share), on_gpu)
        summary["parts"][name] = entry | {"seconds": round(time.monotonic() - started)}
        (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        print(f"{name:<21} {entry['status']}", *entry.get("misses", ()), sep="\n  ", flush=True)
        if entry["status"] == "failed" or (_ALL_PARTS[name].required and entry["status"] in ("missed", "out of time")):
            passed = False
    return passed


def expanded(names: list[str]) -> list[str]:
    """Each part once, with "families" standing for a part for each."""
    groups = [FAMILY_PARTS if name == "families" else [name] for name in names]
    return list(dict.fromkeys(part for group in groups for part in group))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("out/gpu-check"), help="default: %(default)s")
    parser.add_argument("--minutes", type=positive_number, default=9.5, help="default: %(default)s")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*_ALL_PARTS, "families"],
        default=list(PARTS),
        metavar="PART",
        help=f"run these alone: {', '.join(PARTS)}, families, or one family such as family-flux1",
    )
    parser.add_argument("--part", choices=_ALL_PARTS, help=argparse.SUPPRESS)  # how the script calls itself
    args = parser.parse_args()
    folder = args.output.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if args.part is None:
        return 0 if check(expanded(args.only), folder, args.minutes) else 1
    outcome = _ALL_PARTS[args.part].run()
    (folder / f"{args.part}.json").write_text(json.dumps(outcome._asdict(), indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
