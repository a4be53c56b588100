"""Which columns of a file hold a log's fields, and the order that its rows must have."""

__lazy_modules__ = ["pyarrow", "pyarrow.csv", "pyarrow.parquet"]

import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from gymnasium import spaces

from klr_rl.datasets.tables import PARQUET_SUFFIXES, ColumnReader, normalize_name
from klr_rl.datasets.validation import FLAG_SPACE, InvalidCellError, validate_rows
from klr_rl.utils.file_io import open_output
from klr_rl.utils.text_io import read_first_lines
from klr_rl.utils.validation import suggest_name

MAX_INFERRED_STATES = 10_000
_STATE, _COMPONENT = "(observations?|obs|states?)", r"(_.+|\d+)?"
# Each keyword, the field of a dataset that it fills, and the default names of its columns.
_COLUMNS = {
    "observation": ("observations", rf"{_STATE}{_COMPONENT}"),
    "next_observation": ("next_observations", rf"next_?{_STATE}{_COMPONENT}"),
    "action": ("actions", r"actions?(_?\d+)?"),
    "reward": ("rewards", "rewards?"),
    "terminated": ("terminated", "terminated|terminals?|terminations?"),
    "truncated": ("truncated", "truncated|timeouts?|truncations?"),
    "action_mask": ("action_masks", rf"action_masks?{_COMPONENT}"),
    "next_action_mask": ("next_action_masks", rf"next_action_masks?{_COMPONENT}"),
    "episode": ("episode", "episode(_id)?"),
    "step": ("step", "step|timestep|t"),
}


@dataclass(frozen=True, kw_only=True)
class LogFile:
    """Each column keyword takes a name, or a list of names for a vector.

    Attributes:
        next_observation: Without these columns it is the next row's observation, and the last row
            of an episode that does not terminate serves only as that.
        terminated: Also True if each episode's last row terminates, or False if none does.
        episode: Labels, which must not recur once another has begun.
        step: Must rise within an episode. A count from 0 or 1 must rise by 1.
        observation_space: By default Discrete for one column of small integers, and else a Box.
        action_space: By default discrete for integers, and else a Box of the logged range.
        spaces_of: The id of an environment that has both spaces.
    """

    path: Path
    observation: Any = None
    next_observation: Any = None
    action: Any = None
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    action_mask: Any = None
    next_action_mask: Any = None
    episode: Any = None
    step: Any = None
    observation_space: Any = None
    action_space: Any = None
    spaces_of: str | None = None

    @classmethod
    def from_keywords(cls, path: str | Path, **keywords: Any) -> Self:
        names = [field.name for field in fields(cls)]
        for name in keywords.keys() - set(names):
            raise ValueError(f"unknown keyword {name!r}{suggest_name(name, names[1:])}")
        if env_id := keywords.get("spaces_of"):
            with gym.make(env_id) as env:
                keywords = {key: getattr(env, key) for key in names[-3:-1]} | keywords
        return cls(path=Path(path), **keywords)

    def read_dataset(self, dataset_class: Any) -> Any:
        try:
            reader = ColumnReader(self.path, self.reward or "reward")
            columns = {_COLUMNS[key][0]: self._find_columns(key, reader.names) for key in _COLUMNS}
            self._check_columns(columns, reader.names)
            reader.load_columns(list(dict.fromkeys(x for names in columns.values() for x in names)))
            try:
                return self._build_dataset(dataset_class, reader, columns)
            except InvalidCellError as error:
                names = columns[error.field]
                reader.fail(
                    error.row, names[min(error.component or 0, len(names) - 1)], error.cause
                )
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _find_columns(self, key: str, names: list[str]) -> list[str]:
        if isinstance(given := getattr(self, key), bool):
            return []
        if given is None:
            found = [name for name in names if re.fullmatch(_COLUMNS[key][1], normalize_name(name))]
            # Sorted if numbered, so that reordered columns keep their meaning.
            numbers = [re.search(r"\d+$", normalize_name(name)) for name in found]
            if all(numbers) and len({x.string[: x.start()] for x in numbers if x}) == 1:
                return [
                    x for _, x in sorted(zip((int(n[0]) for n in numbers if n), found, strict=True))
                ]
            return found
        by_name = {normalize_name(name): name for name in names} | {name: name for name in names}
        requested = given.split(",") if isinstance(given, str) and given not in names else given
        requested = [requested] if isinstance(requested, str) else list(map(str, requested))
        for name in (x for x in requested if x not in by_name and normalize_name(x) not in by_name):
            raise ValueError(f"{key} names no column: {name!r}{suggest_name(name, names)}")
        return [by_name.get(name) or by_name[normalize_name(name)] for name in requested]

    def _check_columns(self, columns: dict[str, list[str]], names: list[str]) -> None:
        for key in ("observation", "action"):
            if not columns[f"{key}s"]:
                raise ValueError(
                    f"no column is the {key}: name it with {key}=, from {names!s:.200}"
                )
        if not columns["terminated"] and self.terminated is None:
            raise ValueError(
                "no column says where episodes terminate, and are not just cut off: name it with "
                "terminated=, or pass terminated=True if each episode's last row does, or False"
            )
        if self.terminated is True and not (columns["episode"] or columns["step"]):
            raise ValueError("terminated=True needs a column of episodes or of steps")
        if self.observation is self.next_observation is None and columns["next_observations"]:
            get_suffix = lambda name: re.sub(f"^(next_?)?{_STATE}_?", "", normalize_name(name))  # noqa: E731
            following = {get_suffix(name): name for name in columns["next_observations"]}
            if following.keys() != set(map(get_suffix, columns["observations"])):
                raise ValueError(
                    "each observation's column needs its own next_ column, or none has"
                )
            columns["next_observations"] = [
                following[get_suffix(x)] for x in columns["observations"]
            ]

    def _build_dataset(self, cls: Any, reader: ColumnReader, columns: dict[str, list[str]]) -> Any:
        arrays = {
            field: np.hstack(list(map(reader.read_numbers, names)))
            for field, names in columns.items()
            if names and field != "episode"
        }
        count, steps = len(reader.rows), arrays.pop("step", None)
        terminated, truncated = (
            validate_rows(name, arrays.pop(name, np.zeros(count, bool)), FLAG_SPACE, count)
            for name in ("terminated", "truncated")
        )
        labels = reader.read_labels(columns["episode"][0]) if columns["episode"] else None
        is_last = _find_episode_ends(terminated | truncated, labels, steps)
        terminated = is_last if self.terminated is True else terminated
        keys = [key for key in ("observations", "next_observations") if key in arrays]
        space = self.observation_space or _infer_observation_space([arrays[key] for key in keys])
        action_space = self.action_space or _infer_action_space(arrays)
        for key, part in [*((key, space) for key in keys), ("actions", action_space)]:
            if part.shape is None or arrays[key].shape[1] != math.prod(part.shape):
                raise ValueError(f"the {arrays[key].shape[1]} columns of {key} do not fit {part}")
            arrays[key] = arrays[key].reshape(count, *part.shape)
        keywords = {"observation_space": space, "action_space": action_space}
        arrays |= {"terminated": terminated, "truncated": is_last}
        if "next_observations" in arrays:
            dataset = cls(**keywords, **arrays)
            if labels is not None or steps is not None:
                for row in np.flatnonzero(dataset.truncated & ~is_last)[:1]:
                    cause = "it is not the previous row's next observation: a row is out of order"
                    raise InvalidCellError(int(row) + 1, "observations", None, cause)
            return dataset
        rows = np.arange(count) + ~is_last
        arrays["observations"] = validate_rows("observations", arrays["observations"], space, count)
        arrays["next_observations"] = arrays["observations"][rows]
        if "action_masks" in arrays:
            arrays["next_action_masks"] = arrays["action_masks"][rows]
        is_kept = terminated | ~is_last
        arrays["truncated"], reader.rows = is_last | np.roll(~is_kept, -1), reader.rows[is_kept]
        return cls(**keywords, **{name: array[is_kept] for name, array in arrays.items()})


def is_log_file(path: Path) -> bool:
    """A CSV file is a transition table if it has a column of probabilities."""
    if path.suffix.lower() not in (".csv", ".tsv") or not path.is_file():
        return path.suffix.lower() in PARQUET_SUFFIXES
    cells = re.split(r"[,;\t|]", ",".join(read_first_lines(path)[0][:50]))
    return not any(re.fullmatch(r"prob(ability)?(_.*)?", normalize_name(cell)) for cell in cells)


def check_log_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise ValueError(f"a log's name must end in .csv or .parquet, not {path.name!r}")


def write_log(dataset: Any, path: Path) -> None:
    check_log_suffix(path)
    if isinstance(dataset.observations, dict):
        raise ValueError("a file cannot hold Dict observations: use FlattenObservation")
    steps = dataset.steps
    columns = {"episode": (steps == 0).cumsum() - 1, "step": steps}
    for key, (field, _) in _COLUMNS.items():
        if (array := getattr(dataset, field, None)) is not None:
            rows = array.reshape(len(array), -1).T
            columns |= (
                {f"{key}_{i}": x for i, x in enumerate(rows)} if array.ndim > 1 else {key: array}
            )
    write = pa.csv.write_csv if path.suffix.lower() == ".csv" else pa.parquet.write_table
    with open_output(path) as stream:
        write(pa.table(columns), stream)


def _find_episode_ends(is_flagged: np.ndarray, labels: Any, steps: Any) -> np.ndarray:
    """Rejects rows that are out of order."""
    is_last = np.append(is_flagged[:-1], True)
    if labels is not None:
        changes = np.diff(labels)  # Labels are numbered in their order of appearance.
        for row in np.flatnonzero(changes < 0)[:1]:
            raise InvalidCellError(int(row) + 1, "episode", None, "it recurs: sort the rows by it")
        for row in np.flatnonzero(is_last[:-1] & (changes == 0))[:1]:
            raise InvalidCellError(
                int(row) + 1, "episode", None, "it goes on after a row that ends it"
            )
        is_last[:-1] |= changes > 0
    if steps is not None:
        steps = steps[:, 0].astype(float if steps.dtype.kind == "f" else np.int64)
        rises = np.diff(steps)
        if labels is None:
            is_last[:-1] |= steps[1:] == steps.min()
        is_count = steps.min() in (0, 1) and not (steps % 1).any()  # And not a time.
        is_invalid = ~is_last[:-1] & ((rises != 1) if is_count else ~(rises > 0))
        for row in np.flatnonzero(is_invalid)[:1]:
            cause = f"{steps[row + 1]} follows {steps[row]}: a row is missing or out of order"
            raise InvalidCellError(int(row) + 1, "step", None, cause)
    return is_last


def _infer_observation_space(arrays: list[np.ndarray]) -> spaces.Space:
    if all(x.dtype.kind != "f" and x.shape[1] == 1 and x.min() >= 0 for x in arrays):
        count = int(max(x.max() for x in arrays)) + 1
        if count <= MAX_INFERRED_STATES:
            return spaces.Discrete(count)
    # float32 would erase small changes of a large number, such as a time.
    is_large = max(np.nanmax(arrays[0]), -float(np.nanmin(arrays[0]))) > 1e5
    return spaces.Box(-np.inf, np.inf, arrays[0].shape[1:], np.float64 if is_large else np.float32)


def _infer_action_space(arrays: dict[str, np.ndarray]) -> spaces.Space:
    actions = arrays["actions"]
    if actions.dtype.kind == "f":
        box = spaces.Box(-np.inf, np.inf, actions.shape[1:])
        actions = validate_rows("actions", actions, box, len(actions))
        return spaces.Box(actions.min(axis=0), actions.max(axis=0))
    start = np.minimum(actions.min(axis=0), 0).astype(np.int64)
    sizes = actions.max(axis=0) + 1 - start
    if len(sizes) > 1:
        return spaces.MultiDiscrete(sizes, start=start)
    size = arrays["action_masks"].shape[1] if "action_masks" in arrays else sizes[0]
    return spaces.Discrete(size, start=start[0])
