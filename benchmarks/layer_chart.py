"""Draws docs/layer.png from the two tables of a whole layer in docs/performance.md."""

from __future__ import annotations

import re
from pathlib import Path

from chart import draw
from shapes import LAYERS

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {"inference": "inference", "step": "forward and backward"}
PEERS = "PyTorch _grouped_mm", "SonicMoE"


def table_with(column: str, page: str) -> list[dict[str, str]]:
    table = next(one for one in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE) if column in one)
    head, _, *rows = ([one.strip() for one in line.split("|")] for line in table.splitlines())
    return [dict(zip(head, row)) for row in rows]


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    sonic = {row["Shape"]: row["SonicMoE, ms"] for row in table_with("SonicMoE, ms", page)}
    results: dict[str, dict[str, float]] = {}
    for row in table_with("Ours × floor", page)[: len(LAYERS)]:  # noqa: RUF001
        times = results[row["Shape"].replace(", ", ",\n")] = {}
        for i, work in enumerate(TITLES):
            floor = times[f"floor/{work}"] = 1e3 * float(row["Floor, ms"].split("/")[i])
            times[work] = floor * float(row["Ours × floor"].split("/")[i])  # noqa: RUF001
            times[f"{PEERS[0]}/{work}"] = floor * float(row["PyTorch"].split("/")[i])
            times[f"{PEERS[1]}/{work}"] = 1e3 * float(sonic[row["Shape"]].split("/")[i])
    draw(results, TITLES, PEERS, "FusedMoE with its router on one H200", DOCS / "layer.png")


if __name__ == "__main__":
    main()
