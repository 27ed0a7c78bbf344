"""Draws the one-device benchmark: each time as a multiple of its floor."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"paddle_moe_dispatch": "#1f6fd0", "TE Triton": "#8f9aa5", "Liger": "#e3a23b"}
WIDEST = 3.0


def draw(
    results: dict[str, dict[str, float]], titles: dict[str, str], device: str, path: Path
) -> None:
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True)
    legend = {}
    for panel, (work, title) in zip(panels, titles.items()):
        keys = {name: f"{name}/{work}" for name in COLOURS} | {"paddle_moe_dispatch": work}
        keys = {
            name: key
            for name, key in keys.items()
            if all(key in times for times in results.values())
        }
        height = 0.8 / len(keys)
        for i, (name, key) in enumerate(keys.items()):
            ratios = [times[key] / times[f"floor/{work}"] for times in results.values()]
            rows = [row - 0.4 + (i + 0.5) * height for row in range(len(results))]
            legend[name] = panel.barh(
                rows, [min(one, WIDEST) for one in ratios], height, color=COLOURS[name]
            )
            labels = [
                f"{times[key]:.{0 if times[key] >= 20 else 1}f} µs"
                + f" ({ratio:.1f}x)" * (ratio > WIDEST)
                for times, ratio in zip(results.values(), ratios)
            ]
            panel.bar_label(legend[name], labels, padding=3, fontsize=8)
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
