"""Parse a command line into a documented dataclass, with tyro.

This adds step counts such as 1e6, NAME=VALUE lists, repeatable list options and one-line errors.
"""

__lazy_modules__ = ["klr_rl.utils.validation", "tomllib", "tyro", "tyro.constructors"]

import ast
import io
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any, get_args

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from klr_rl.utils.validation import suggest_name


class UsageError(ValueError):
    """The command line is invalid."""


def parse_arguments[T](cls: type[T], argv: Sequence[str], prog: str) -> T:
    registry = ConstructorRegistry()
    integer = PrimitiveConstructorSpec(
        1,
        "INT",
        lambda tokens: parse_integer(*tokens),
        lambda x: type(x) is int,
        lambda x: [str(x)],
    )
    registry.primitive_rule(lambda info: integer if info.type is int else None)
    argv, errors = _merge_list_options(argv, dict(_iterate_options(cls))), io.StringIO()
    config = (tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff)
    try:
        with redirect_stderr(errors):
            return tyro.cli(cls, args=argv, prog=prog, registry=registry, config=config)
    except SystemExit as exit_request:
        if not exit_request.code:  # After --help.
            raise
    # tyro has no public hook for errors, and prints them in a box.
    message = re.sub(r"\x1b\[[\d;]*m|[─-╿]", " ", errors.getvalue()).partition("For full help")[0]
    raise UsageError(f"{' '.join(message.split())} (see `{prog} --help`)")


def parse_value(text: str) -> Any:
    """A TOML value, or else a Python literal such as None, .5 or 1,2, or else the text."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def parse_integer(text: str) -> int:
    return int(float(text)) if "e" in text.lower() and float(text).is_integer() else int(text)


def parse_mapping(tokens: list[str]) -> dict[str, Any]:
    if not all("=" in token for token in tokens):
        raise ValueError(f"expected NAME=VALUE, got {' '.join(tokens)!r}")
    return {name: parse_value(text) for name, text in (token.split("=", 1) for token in tokens)}


def _iterate_options(cls: Any) -> Iterator[tuple[str, bool]]:
    """Each option of the dataclass `cls`, and whether it takes a list."""
    for field in fields(cls):
        name, types = field.name.replace("_", "-"), [field.type]
        for annotation in types:  # Flattens Annotated and unions.
            types += get_args(annotation)
        if nested := next(filter(is_dataclass, types[:2]), None):
            yield from _iterate_options(nested)
        else:
            yield f"--{name}", tuple in types or dict in types
        if bool in types:
            yield f"--no-{name}", False


def _merge_list_options(argv: Sequence[str], is_list: dict[str, bool]) -> list[str]:
    """Join the values of a repeated list option, of which tyro would keep only the last."""
    plain: list[str] = []
    lists: dict[str, list[str]] = {}
    target, end = plain, argv.index("--") if "--" in argv else len(argv)
    for token in argv[:end]:
        if token.startswith("--"):
            option, has_value, value = token.partition("=")
            if (option := option.replace("_", "-")) not in (*is_list, "--help"):
                raise UsageError(f"unknown option {option}{suggest_name(option, is_list)}")
            target = plain
            if is_list.get(option):
                values = lists.setdefault(option, [option])
                values += [value] if has_value else []
                target = plain if has_value else values
                continue
        target.append(token)
    return [*plain, *chain(*lists.values()), *argv[end:]]
