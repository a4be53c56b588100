"""Read the TOML files that users write: recipes and studies."""

import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, Self, get_args

from klr_rl.utils.text_io import read_text
from klr_rl.utils.validation import check_keys, convert_value

MAX_FILE_BYTES = 2**20


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_FILE_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Config:
    """msgspec checks each field's type and range, whether a file, a flag or code sets it."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, item_type = getattr(self, field.name), next(iter(get_args(field.type)), None)
            if isinstance(value, list) and hasattr(item_type, "from_mapping"):
                # msgspec would ignore the unknown keys of nested tables.
                value = [item_type.from_mapping(v) if isinstance(v, dict) else v for v in value]  # type: ignore[union-attr]
            object.__setattr__(self, field.name, convert_value(field.name, value, field.type))

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, Any]) -> Self:
        check_keys(mapping, (field.name for field in fields(cls)))
        for field in fields(cls):
            if field.name not in mapping and field.default is field.default_factory is MISSING:
                raise ValueError(f"the key {field.name!r} is missing")
        return cls(**mapping)

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        mapping = read_toml(path)
        try:
            return cls.from_mapping(mapping)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
