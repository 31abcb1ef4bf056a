"""A benchmark's report as text, JSON and a plot."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from calotype.atomic import write_file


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


def as_text(report: dict[str, Any]) -> str:
    reference = report["reference"]
    workloads = []
    for workload, result in report["workloads"].items():
        base = result["contenders"][reference]
        for name, own in result["contenders"].items():
            workloads.append(
                {
                    "workload": workload,
                    "contender": name,
                    "requests/s": own["requests_per_s"],
                    "mean s": own["mean_s"],
                    "p50 s": own["p50_s"],
                    "p99 s": own["p99_s"],
                    "throughput gain": own["requests_per_s"] / base["requests_per_s"],
                    "latency gain": base["mean_s"] / own["mean_s"],
                    "pixel error": own["pixel_error"],
                }
            )
    processes = [
        {
            "contender": name,
            "first output s": own["startup_s"],
            "peak host MiB": own["peak_host_mb"],
            "peak GPU MiB": own["peak_gpu_mb"] or None,
        }
        for name, own in report["processes"].items()
    ]
    machine = ", ".join(f"{key} {value}" for key, value in report["machine"].items() if value)
    heading = f"{report['model']}: {machine}\nMedians of the repeats. Gains are over {reference}.\n"
    return "\n".join([heading, table(workloads), table(processes)])


def write(report: dict[str, Any], folder: Path) -> None:
    """`report.json` and `report.png`."""
    from matplotlib.figure import Figure

    write_file(folder / "report.json", msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    workloads = report["workloads"]
    figure = Figure(figsize=(1 + 2.4 * len(workloads), 5), layout="constrained")
    figure.suptitle(report["model"])
    grid = figure.subplots(2, len(workloads), squeeze=False)
    for column, (workload, result) in zip(grid.T, workloads.items(), strict=True):
        names = list(result["contenders"])
        for axes, key in zip(column, ("mean_s", "requests_per_s"), strict=True):
            values = [own[key] for own in result["contenders"].values()]
            axes.bar_label(axes.bar(names, values, color=[f"C{index}" for index in range(len(names))]), fmt="%.3g")
            axes.margins(y=0.15)
        column[0].set_title(workload)
    grid[0, 0].set_ylabel("mean latency, s")
    grid[1, 0].set_ylabel("requests per second")
    chart = io.BytesIO()
    figure.savefig(chart, format="png")
    write_file(folder / "report.png", chart.getvalue())
