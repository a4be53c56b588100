"""Import the user's own code by `module:name`.

Importing runs code. So a name must come from a flag, recipe or study, and never from a checkpoint.
"""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_IMPORT_NAME = re.compile(r"(?!\d)\w+(\.\w+)*:(?!\d)\w+(\.\w+)*")


def is_import_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_IMPORT_NAME.fullmatch(value))


def add_working_directory_to_path() -> None:
    """Last, so that a file there cannot shadow an installed package."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_object(name: str) -> Any:
    """The object `module:name`, where the module may be in the working directory."""
    if not is_import_name(name):
        raise ValueError(f"expected module:name, such as my_code:MyClass, not {name!r:.60}")
    add_working_directory_to_path()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot import {name}: {error}") from error


def parse_entry(entry: Any) -> tuple[str, dict[str, Any]]:
    """The name and the keywords of `"module:name"` or `{"module:name": keywords}`."""
    pairs = list(entry.items()) if isinstance(entry, dict) else [(entry, {})]
    if len(pairs) != 1 or not is_import_name(pairs[0][0]) or not isinstance(pairs[0][1], dict):
        raise ValueError(
            f'expected "module:name" or {{"module:name" = {{keywords}}}}, not {entry!r:.60}'
        )
    return pairs[0]


def list_strings(value: Any) -> list[str]:
    """The strings and paths in nested containers, with the keys of mappings."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return [string for item in items for string in list_strings(item)]
    return [str(value)] if isinstance(value, str | Path) else []


def list_import_names(value: Any) -> list[str]:
    return list(filter(is_import_name, list_strings(value)))


def select_keywords(function: Callable[..., Any], /, **available: Any) -> dict[str, Any]:
    """Those of `available` that the signature of `function` names."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in available.items() if name in parameters}
