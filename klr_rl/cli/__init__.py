"""The `klr` command: parse arguments, call the package, and print."""

from klr_rl.cli.dispatch import main

__all__ = ["main"]
