"""`python -m properly` is the `properly` command."""

from properly.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
