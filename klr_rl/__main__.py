"""`python -m klr_rl` is the `klr` command."""

from klr_rl.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
