"""Draws a benchmark: each time as a multiple of its floor."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

OURS, COLOURS = "paddle_moe_dispatch", ("#1f6fd0", "#8f9aa5", "#e3a23b")
WIDEST = 3.0


def _label(time: float, ratio: float) -> str:
    text = f"{time / 1e3:.1f} ms" if time >= 1e3 else f"{time:.{0 if time >= 20 else 1}f} µs"
    return text + f" ({ratio:.1f}x)" * (ratio > WIDEST)


def draw(
    results: dict[str, dict[str, float]],
    titles: dict[str, str],
    peers: Sequence[str],
    device: str,
    path: Path,
) -> None:
    """`results` has each shape's microseconds under "WORK", "floor/WORK" and "PEER/WORK"."""
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True)
    legend, height = {}, 0.8 / (1 + len(peers))
    for panel, (work, title) in zip(panels, titles.items()):
        for i, name in enumerate([OURS, *peers]):
            key = work if name == OURS else f"{name}/{work}"
            bars = [
                (row - 0.4 + (i + 0.5) * height, times[key], times[key] / times[f"floor/{work}"])
                for row, times in enumerate(results.values())
                if key in times
            ]
            if bars:
                rows, times, ratios = zip(*bars)
                lengths = [min(one, WIDEST) for one in ratios]
                legend[name] = panel.barh(rows, lengths, height, color=COLOURS[i])
                panel.bar_label(
                    legend[name], list(map(_label, times, ratios)), padding=3, fontsize=8
                )
        legend["floor"] = panel.axvline(1, color="black", linestyle="--", linewidth=1)
        panel.set(
            title=title,
            xlim=(0, WIDEST + 0.9),
            xticks=[0, 1, 2, 3],
            xlabel="time / floor (lower is better)",
        )
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), list(results))
    panels[0].invert_yaxis()
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False
    )
    figure.suptitle(f"{device}, bfloat16, CUDA graph replay")
    figure.savefig(path, dpi=110)
