"""What a user should know about a result."""

from typing import NamedTuple


class Note(NamedTuple):
    """One sentence or two. The command prints them all."""

    text: str
    warning: type[Warning] | None = None
    """What `score_table` raises it as, if it is more than a description."""
