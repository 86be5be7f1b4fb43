"""Draws compare_peers.py's JSON files as one bar chart, a panel for each."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

OURS, PEER = "#1f6feb", "#8c959f"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    arguments = parser.parse_args()
    reports = [json.loads(path.read_bytes()) for path in arguments.reports]
    bars = [len(report["results"]) for report in reports]
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 0.3 * sum(bars) + 0.7 * len(bars)), layout="constrained")
    panels = figure.subplots(len(reports), squeeze=False, height_ratios=bars)[:, 0]
    for panel, report in zip(panels, reports, strict=True):
        speeds = {name: result["tokens_per_second"] for name, result in report["results"].items()}
        names = sorted(speeds, key=speeds.__getitem__)
        colours = [OURS if name.startswith("llm-sut") else PEER for name in names]
        panel.bar_label(
            panel.barh(names, [speeds[name] for name in names], color=colours),
            fmt="%.3g" if max(speeds.values()) < 100 else "%.0f",
            padding=3,
        )
        subject = f"{Path(report['model']).name}, {report['scenario']}, {report['isa']}"
        panel.set_title(f"{subject}: output tokens/s", loc="left", fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(arguments.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
