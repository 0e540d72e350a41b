"""Formatting of numbers, user-supplied text and tables for a terminal."""

import math
from collections.abc import Iterable, Mapping, Sequence

_MAX_LISTED_ITEMS = 8


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters with Python escapes, which are safe for a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_install_hint(extra: str) -> str:
    """Return the pip command that installs the optional dependency group `extra` from a clone.

    A clone is needed because "properly" on PyPI is another project.
    """
    return f'run pip install ".[{extra}]" in a clone of properly'


def format_list(items: Iterable[object]) -> str:
    """Join the reprs of the first few `items`, and give the count of the others."""
    texts = [repr(item) for item in items]
    omitted_count = len(texts) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(texts[:_MAX_LISTED_ITEMS]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 case" or "1,200 cases"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_estimator(fair: bool | float | None) -> str:
    """Return the name of the ensemble estimator that the `fair` option of a score selects."""
    names: dict[float | None, str] = {None: "fair", 1: "fair", 0: "empirical"}
    return f"{names.get(fair, f'{fair} fair')} estimator"


def format_cells(values: Sequence[object]) -> list[str]:
    """Return `values` as text, with the same number of decimals for all floats.

    That number, limited to the range 1 to 5, is chosen so that the lower quartile of the absolute
    values shows three significant digits.
    """
    magnitudes = sorted(abs(x) for x in values if isinstance(x, float) and 0 < abs(x) < math.inf)
    lower_quartile = magnitudes[len(magnitudes) // 4] if magnitudes else 1
    decimals = min(max(2 - math.floor(math.log10(lower_quartile)), 1), 5)

    def format_cell(value: object) -> str:
        if value is None or value != value:
            return "-"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if not isinstance(value, float):
            return escape_control_characters(str(value))
        is_fixed_point = not value or 10**-decimals <= abs(value) < 1e12
        return f"{value:.{decimals}f}" if is_fixed_point else f"{value:.1e}"

    return [format_cell(value) for value in values]


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    import wcwidth  # Deferred, because it loads large Unicode tables.

    return wcwidth.wcswidth(text)


def _format_column(name: str, values: Sequence[object]) -> list[str]:
    lines = [escape_control_characters(name), *format_cells(values)]
    width = max(map(_get_display_width, lines))
    lines.insert(1, "-" * width)
    is_text = any(isinstance(value, str) for value in values)
    paddings = [(cell, " " * (width - _get_display_width(cell))) for cell in lines]
    return [cell + padding if is_text else padding + cell for cell, padding in paddings]


def _join_columns(columns: Iterable[list[str]]) -> str:
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def format_table(columns: Mapping[str, Sequence[object]]) -> str:
    """Return `columns` as a table, with numbers right-aligned and text left-aligned."""
    return _join_columns(_format_column(name, values) for name, values in columns.items())


def format_folded_table(
    columns: Mapping[str, Sequence[object]],
    labels: Sequence[str],
    column_groups: Sequence[Sequence[str]],
    width: int,
) -> str:
    """Return `format_table(columns)`, split into several tables if it exceeds `width`.

    Each table repeats the columns named in `labels`, and no group in `column_groups` is split.
    """
    aligned = {name: _format_column(name, values) for name, values in columns.items()}

    def is_within_width(*names: str) -> bool:
        return sum(len(aligned[name][1]) + 2 for name in names) - 2 <= width

    can_fold = all(is_within_width(*labels, *group) for group in column_groups)
    if is_within_width(*columns) or not can_fold:
        return _join_columns(aligned.values())
    panels = [[*labels]]
    for group in column_groups:
        if not is_within_width(*panels[-1], *group):
            panels.append([*labels])
        panels[-1] += group
    return "\n\n".join(_join_columns(aligned[name] for name in panel) for panel in panels)
