#!/usr/bin/env python3
"""Draws fusemm's speed-up over the fastest recorded peer against M, as the README shows it.

Each point is the geometric mean over a family's shapes. Needs matplotlib.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from score import HERE, Row, key, read

FAMILIES = {
    "w4a16": ("int4 × bf16", "#0072B2", "o"),
    "w4a8": ("int4 × FP8", "#56B4E9", "v"),
    "fp8_row": ("FP8, row scales", "#D55E00", "s"),
    "fp8_block": ("FP8, block scales", "#009E73", "D"),
    "bf16": ("bf16", "#666666", "^"),
}


def speed_ups(family: str, results: list[Row], peers: list[Row]) -> dict[int, float]:
    ours = {key(row): float(row["us"]) for row in results if row["backend"] == "native" and row["family"] == family}
    by_tokens = defaultdict(list)
    for case, us in ours.items():
        if times := [float(row["us"]) for row in peers if key(row) == case]:
            by_tokens[int(case[1].partition("x")[0])].append(min(times) / us)
    return {tokens: geometric_mean(ratios) for tokens, ratios in sorted(by_tokens.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=HERE / "results" / "h100.csv")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs" / "speed-up.svg")
    args = parser.parse_args()
    try:
        results, peers = read(args.results), read(HERE / "peers_h100.csv")
    except OSError as error:
        parser.error(str(error))

    # A fixed salt and no date, so that the same results give the same file.
    plt.rcParams.update({"svg.hashsalt": "fusemm", "svg.fonttype": "none", "font.size": 10})
    figure, axes = plt.subplots(figsize=(7.6, 2.9), layout="constrained")
    ticks: set[int] = set()
    for family, (label, color, marker) in FAMILIES.items():
        if points := speed_ups(family, results, peers):
            axes.plot(list(points), list(points.values()), label=label, color=color, marker=marker, markersize=4.5)
            ticks.update(points)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="fastest peer")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(ticks), [f"{tokens:,}" for tokens in sorted(ticks)])
    axes.yaxis.set_major_formatter("{x:.2f}×")
    axes.set(xlabel="M (tokens)", ylabel="Speed-up on an H100")
    axes.grid(axis="y", color="#E5E5E5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
