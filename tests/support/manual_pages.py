"""Parse the tables and code blocks in README.md and the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_table_rows(page, heading):
    """Return the rows of the first table under `heading`, as dicts keyed by column title."""
    section = (ROOT / page).read_text("utf-8").split(f"\n## {heading}\n")[1]
    lines = re.search(r"(?m)(^\|.*\n)+", section)[0].splitlines()
    titles, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, cells, strict=True)) for cells in body]


def find_code_spans(cell):
    """Return the text of each backtick-quoted span in the Markdown table `cell`."""
    return re.findall("`(.+?)`", cell)


def read_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"))
