"""One module for each command, with a dataclass `Args` and `run_command(args) -> exit status`.

Each imports the rest of the package lazily, so that `--help` and usage errors are fast.
"""
