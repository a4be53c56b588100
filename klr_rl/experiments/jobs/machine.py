"""The hardware and software that a result came from."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from klr_rl.version import __version__


def describe_machine() -> dict[str, str]:
    return {
        "processor": _get_processor_name(),
        "cores": str(os.cpu_count()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "klr-rl": __version__,
    } | {name: version(name) for name in ("stable-baselines3", "gymnasium", "torch", "numpy")}


def _get_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor()
