"""A benchmark's report as text, JSON and a plot."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from calotype.atomic import write_file
from calotype.bench import limit, noise

_METHOD = (
    "Medians of the repeats, with the lowest and the highest. Each contender is warmed up first, and no repeat shares "
    "a prompt with another. The pixel error is the largest difference from diffusers, on a scale from 0 to 1."
)
_FIGURES = {
    "requests/s": "requests_per_s",
    "mean s": "mean_s",
    "p50 s": "p50_s",
    "p99 s": "p99_s",
    "share of limit": "share_of_limit",
}


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A Markdown table whose columns are the rows' keys."""
    lines = [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines) + "\n"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return "-" if value is None else str(value)


def with_spread(value: float, spread: Sequence[float]) -> str:
    return f"{_cell(value)} ({_cell(spread[0])} to {_cell(spread[1])})"


def figure_cell(own: dict[str, Any], key: str) -> str | None:
    """A contender's figure, if it has it."""
    if key not in own:
        return None
    return with_spread(own[key], own["spread"][key]) if len(own["repeats"]) > 1 else _cell(own[key])


def gain_cell(gain: noise.Gain) -> str:
    if gain["verdict"] is None:
        return f"{gain['gain']:.2f}"
    return f"{gain['gain']:.2f} ({gain['spread'][0]:.2f} to {gain['spread'][1]:.2f})"


def note(*sentences: str) -> str:
    return textwrap.fill(" ".join(sentences), 120) + "\n"


def machine_line(report: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in report["machine"].items() if value)


def as_text(report: dict[str, Any]) -> str:
    results = report["workloads"]
    heading = f"{report['model']}: {machine_line(report)}\n{note(_METHOD)}"
    blocks = [heading, table(_time_rows(results))]
    if gains := _gain_rows(results):
        blocks += [note(noise.RULE), table(gains)]
    if limits := _limit_rows(results):
        blocks += [note(limit.COUNTED), table(limits)]
    return "\n".join([*blocks, "These are measured once.\n", table(_process_rows(report["processes"]))])


def _time_rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"workload": workload, "contender": name}
        | {column: figure_cell(own, key) for column, key in _FIGURES.items()}
        | {"pixel error": own["pixel_error"]}
        for workload, result in results.items()
        for name, own in result["contenders"].items()
    ]


def _gain_rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for workload, result in results.items():
        for name, own in result["contenders"].items():
            for base, gains in own["gains"].items():
                row = {"workload": workload, "contender": name, "over": base}
                for kind, gain in gains.items():
                    row |= {f"{kind} gain": gain_cell(gain), f"{kind} verdict": gain["verdict"]}
                rows.append(row)
    return rows


def _limit_rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for workload, result in results.items():
        if (counts := result["limit"]) is None:
            continue
        row = {
            "workload": workload,
            "product GFLOP": counts["product_flops"] / 1e9,
            "attention GFLOP": counts["attention_flops"] / 1e9,
        }
        for dtype, rate in counts["flops_per_s"].items():
            row[f"best {dtype} GFLOP/s"] = with_spread(rate["best"] / 1e9, [end / 1e9 for end in rate["spread"]])
        rows.append(row)
    return rows


def _process_rows(processes: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {
            "contender": name,
            "first output s": own["startup_s"],
            "peak host MiB": own["peak_host_mb"],
            "peak GPU MiB": own["peak_gpu_mb"] or None,
            "compiled graphs": own.get("compiled_graphs"),
        }
        for name, own in processes.items()
    ]


def write(report: dict[str, Any], folder: Path) -> None:
    """`report.json` and `report.png`."""
    from matplotlib.figure import Figure

    write_file(folder / "report.json", msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    workloads = report["workloads"]
    figure = Figure(figsize=(3 + 1.3 * len(report["processes"]) * len(workloads), 6), layout="constrained")
    figure.suptitle(f"{report['model']}\nmedians and ranges; verdicts against {report['reference']}")
    grid = figure.subplots(2, len(workloads), squeeze=False)
    for column, (workload, result) in zip(grid.T, workloads.items(), strict=True):
        _draw(column[0], result["contenders"], "mean_s", "latency", report["reference"])
        _draw(column[1], result["contenders"], "requests_per_s", "throughput", report["reference"])
        column[0].set_title(workload)
    grid[0, 0].set_ylabel("mean latency, s")
    grid[1, 0].set_ylabel("requests per second")
    chart = io.BytesIO()
    figure.savefig(chart, format="png")
    write_file(folder / "report.png", chart.getvalue())


def _draw(axes: Any, contenders: dict[str, Any], key: str, kind: str, reference: str) -> None:
    for name, own in contenders.items():
        low, high = own["spread"][key]
        label = [_cell(own[key])]
        if reference in own["gains"] and (verdict := own["gains"][reference][kind]["verdict"]):
            label.append(verdict)
        if kind == "latency" and "share_of_limit" in own:
            label.append(f"{own['share_of_limit']:.0%} of limit")
        bar = axes.bar(name, own[key], yerr=[[own[key] - low], [high - own[key]]], capsize=4)
        axes.bar_label(bar, ["\n".join(label)], fontsize="small")
    axes.margins(y=0.3)
