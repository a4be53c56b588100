"""Select the command, and turn its errors into a message and an exit status."""

__lazy_modules__ = ["klr_rl.utils.validation", "traceback"]

import gc
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module

import gymnasium as gym

from klr_rl.cli.parsing import UsageError, parse_arguments
from klr_rl.utils.validation import suggest_name
from klr_rl.version import __version__

COMMANDS = {
    "train": "Train an agent on an environment or a log, or from a recipe",
    "solve": "Solve a tabular model or a POMDP exactly",
    "validate": "Train, then check the learned values against the exact ones",
    "evaluate": "Measure a saved agent's returns and their tail",
    "record": "Write a log of a policy's transitions, to train on",
    "export": "Write a saved agent's policy as an ONNX or torch program",
    "compare": "Compare agents with SAC, PPO and DQN, and write a report",
    "tune": "Search for settings, and write a recipe",
    "demo": "Show averse, neutral and seeking agents, and time SAC and PPO",
}
# What bad input, a full disk or a missing extra raises. Anything else is a bug, and shows as one.
_USER_ERRORS = (ValueError, OSError, ArithmeticError, MemoryError, ImportError, RuntimeError)
_FRAMEWORK_PACKAGES = ("klr_rl", "gymnasium", "stable_baselines3")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if argv is None and {"-h", "--help"} & {*rest}:
        # Offsets tyro's start-up. The process exits next, so it needs no garbage collection.
        gc.freeze()
        gc.disable()
        sys.set_lazy_imports("all")
    threading.excepthook = _report_thread_error
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            return _dispatch_command(name, rest)
    except KeyboardInterrupt:
        return 130
    except (Exception, SystemExit) as error:
        if _is_from_user_environment(error):
            traceback.print_exception(error)
            return 1
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if os.environ.get("KLR_TRACEBACK") or not isinstance(error, _USER_ERRORS):
            raise
        _print_message("error", error)
        return 2 if isinstance(error, UsageError) else 1


def _is_from_user_environment(error: BaseException) -> bool:
    """Whether `error`, or its cause, came from third-party code that an environment ran."""
    is_in_environment = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        instance, module = frame.f_locals.get("self"), frame.f_globals.get("__name__", "")
        if isinstance(instance, gym.Env):
            is_in_environment |= frame.f_code.co_name in ("step", "reset")
            module = type(instance).__module__
        is_third_party = module.partition(".")[0] not in _FRAMEWORK_PACKAGES
        if is_third_party and (is_in_environment or isinstance(instance, gym.Env)):
            return True
    return error.__cause__ is not None and _is_from_user_environment(error.__cause__)


def _report_thread_error(arguments: threading.ExceptHookArgs) -> None:
    """TensorBoard raises its writer thread's error again in the main thread, which reports it."""
    if not type(arguments.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(arguments)


def _print_message(kind: str, message: object) -> None:
    text = re.sub(r"\x1b\[\d*m", "", str(message))  # Gymnasium colours its warnings.
    print(f"klr: {kind}: {' '.join(text.split()) or type(message).__name__}", file=sys.stderr)


def _dispatch_command(name: str, argv: Sequence[str]) -> int:
    if name in ("-h", "--help", "--version"):
        print(f"klr {__version__}" if name == "--version" else _format_overview())
        return 0
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name!r}{suggest_name(name, COMMANDS)}")
    command = import_module(f"klr_rl.cli.commands.{name}")
    return command.run_command(parse_arguments(command.Args, argv, prog=f"klr {name}")) or 0


def _format_overview() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: klr COMMAND [options]\n\n"
        "KL-regularised, risk-sensitive reinforcement learning.\n\n"
        f"{commands}\n\n"
        "`klr COMMAND --help` lists a command's options."
    )
