"""Draws the tables of docs/performance.md that compare XCE with its peers. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
FIGURE = re.compile(r"([\d,.]+) \(([\d,.]+) to ([\d,.]+)\)")
ROWS = {
    "An array on 2 slots": "An array of /bin/true on 2 slots\ntasks/s, higher is better",
    "Running one job, idle": "Running one job on an idle cluster\nms, lower is better",
    "A chain of jobs, 200 long": "A chain of dependent jobs\nms a hop, lower is better",
}


def read_row(start: str) -> dict[str, list[float]]:
    """Gives each column's median, least and most."""
    for table in (DOCS / "performance.md").read_text().split("\n\n"):
        rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
        for row in rows:
            if row[0].startswith(start):
                cells = zip(rows[0], map(FIGURE.match, row), strict=True)
                return {
                    name.replace("`", ""): [float(n.replace(",", "")) for n in found.groups()]
                    for name, found in cells
                    if found
                }
    raise SystemExit(f"no row starts with {start!r}")


def main() -> None:
    figure, panels = plt.subplots(1, len(ROWS), figsize=(12, 2.8), layout="constrained")
    for panel, (start, title) in zip(panels, ROWS.items(), strict=True):
        row = read_row(start)
        for name, (median, least, most) in reversed(row.items()):
            colour = "#1f6feb" if name == "XCE" else "#afb8c1"
            panel.barh(name, median, xerr=[[median - least], [most - median]], color=colour)
            panel.annotate(
                f"{median:,g}", (most, name), (4, 0), textcoords="offset points", va="center"
            )
        panel.set_title(title, loc="left", fontsize=10)
        panel.margins(x=0.18)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
