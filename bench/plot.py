#!/usr/bin/env python3
"""Draws the README's two plots from the recorded results. Needs matplotlib."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from score import HERE, Row, key, read

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#BBBBBB"
FAMILIES = {
    "w4a16": ("int4 × bf16", BLUE, "o"),
    "w4a8": ("int4 × FP8", "#56B4E9", "v"),
    "fp8_row": ("FP8, row scales", ORANGE, "s"),
    "fp8_block": ("FP8, block scales", "#009E73", "D"),
    "bf16": ("bf16", "#666666", "^"),
}
MODELS = {
    "serve_llama8b_w4a16": "Llama-3.1-8B, int4",
    "serve_llama8b_fp8": "Llama-3.1-8B, FP8",
    "serve_qwen30b_w4a16": "Qwen3-30B-A3B, int4",
    "serve_qwen30b_fp8_block": "Qwen3-30B-A3B, FP8",
}
STEPS = {"batch1": "1", "batch16": "16", "batch64": "64", "prefill4096": "prefill"}


def times(rows: list[Row], column: str, name: str) -> dict[tuple[str, str], float]:
    return {key(row): float(row["us"]) for row in rows if row[column] == name}


def speed_ups(family: str, results: list[Row], peers: list[Row]) -> dict[int, float]:
    """For each M, the geometric mean over the family's shapes."""
    by_tokens = defaultdict(list)
    for case, us in times(results, "backend", "native").items():
        if case[0] == family and (theirs := [float(row["us"]) for row in peers if key(row) == case]):
            by_tokens[int(case[1].partition("x")[0])].append(min(theirs) / us)
    return {tokens: geometric_mean(ratios) for tokens, ratios in sorted(by_tokens.items())}


def draw_matmuls(results: list[Row], peers: list[Row]) -> Figure:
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
    figure.legend(loc="outside right center", frameon=False)
    return figure


def best_option(case: tuple[str, str], peers: list[Row]) -> float:
    """How much faster than its default vLLM can be made by choosing other kernels, both from the peers' record."""
    recorded = {row["peer"]: float(row["us"]) for row in peers if key(row) == case}
    return recorded["vLLM"] / min(recorded.values())


def draw_serving(results: list[Row], peers: list[Row]) -> Figure:
    ours, default = times(results, "backend", "native"), times(results, "backend", "vllm")
    figure, panels = plt.subplots(1, len(MODELS), figsize=(8.6, 2.6), sharey=True, layout="constrained")
    legend = {}
    for axes, (family, title) in zip(panels, MODELS.items(), strict=True):
        cases, places = [(family, step) for step in STEPS], range(len(STEPS))
        beside = [place - 0.2 for place in places]
        legend["vLLM's default kernels"] = axes.bar(beside, 1, 0.36, color=GREY)
        gains = [best_option(case, peers) - 1 for case in cases]
        legend["its best other kernels, where measured"] = axes.bar(beside, gains, 0.36, bottom=1, color="#666666")
        ratios = [default[case] / ours[case] for case in cases]
        bars = legend["fusemm"] = axes.bar([place + 0.2 for place in places], ratios, 0.4, color=BLUE)
        axes.bar_label(bars, fmt="{:.2f}×", padding=2, fontsize=9)
        axes.set_xticks(places, STEPS.values())
        axes.set_title(title, fontsize=10)
        axes.tick_params(left=axes is panels[0])
        axes.spines["left"].set_visible(axes is panels[0])
        axes.margins(y=0.15)
    panels[0].yaxis.set_major_formatter("{x:.1f}×")
    panels[0].set_ylabel("Speed on an H100")
    figure.supxlabel("Requests in a decoding step, or a prefill of 4,096 tokens", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results/h100.csv", help="from `fusemm bench --csv`")
    parser.add_argument("--serving", type=Path, default=HERE / "results/serve_h100.csv", help="from serve.py")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs", help="gets speed-up.svg and vllm.svg")
    args = parser.parse_args()

    # A fixed salt and no date, so that the same results give the same file.
    plt.rcParams.update({"svg.hashsalt": "fusemm", "svg.fonttype": "none", "font.size": 10})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    try:
        peers = read(HERE / "peers_h100.csv")
        figures = {"speed-up": draw_matmuls(read(args.results), peers), "vllm": draw_serving(read(args.serving), peers)}
        for name, figure in figures.items():
            figure.savefig(args.output / f"{name}.svg", metadata={"Date": None})
    except OSError as error:
        parser.error(str(error))
    except KeyError as error:
        parser.error(f"the results lack {error}")


if __name__ == "__main__":
    main()
