"""A progress bar for long work, shown only in a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_PATIENCE = 1.0  # Seconds before a bar is worth showing.


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a function of the work done and the work in all."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from tqdm import tqdm

    shape = "{desc} {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left"
    with tqdm(desc="Scoring", bar_format=shape, delay=_PATIENCE, leave=False) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
