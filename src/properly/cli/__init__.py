"""The `properly` command: arguments in, text out."""

import os
import sys
from collections.abc import Sequence

from properly import text
from properly.cli.arguments import parser


def _abandon_stdout() -> None:
    """Drop what cannot be written, of which Python would complain again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(problem: str) -> int:
    print(f"properly: error: {text.escape_control_characters(problem)}", file=sys.stderr)
    return 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code: 2 for bad input, or a lack of disk or memory."""
    given = parser().parse_args(arguments)
    try:
        from properly.cli import commands  # Help and usage need not wait for Polars.

        commands.run(given)
        sys.stdout.flush()
    except BrokenPipeError:
        pass  # The reader has had enough.
    except (ValueError, OSError) as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory; score less at once with --where. {error}".strip())
    except KeyboardInterrupt:
        return 130
    finally:
        _abandon_stdout()
    return 0
