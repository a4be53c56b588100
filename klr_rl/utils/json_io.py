"""Results as JSON that any parser reads."""

import json
import math
from collections.abc import Mapping
from typing import Any


def format_json(results: Any, indent: int | None = None) -> str:
    """JSON has no infinity or NaN, so those become "inf", "-inf" and null."""
    return json.dumps(_to_json_data(results), allow_nan=False, indent=indent, default=str)


def _to_json_data(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_data(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
