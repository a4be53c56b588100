"""The file format: a tree of JSON values, NumPy arrays and tensors, in a zip.

    header.json             format, version, kind, and the CRC-32 of every other member
    tree.json               the tree, in which {"$": ...} marks what JSON has no form for
    arrays/N.safetensors    the arrays, named by their key path in the tree

Reading never unpickles and imports nothing. Writing is atomic.
"""

import json
import math
import os
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import safetensors.numpy
import torch

from klr_rl.agents.checkpoint.migrations import migrate_tree
from klr_rl.utils.file_io import open_atomically

FORMAT = "klr_rl"
VERSION = 2
MAX_JSON_BYTES = 2**26
# A full replay buffer is written a shard at a time, so that saving needs little extra memory.
SHARD_BYTES = 2**20
_SHARD = "arrays/{}.safetensors"
_ALWAYS_INFLATED_BYTES = 2**23
# What code raises when it meets data of the wrong shape or type.
DESERIALIZATION_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)

File = str | os.PathLike[str] | IO[bytes]


class CheckpointError(ValueError):
    """A file cannot be loaded. The message says why."""


def write_archive(file: File, kind: str, tree: Any) -> None:
    """Write `tree`. A path gains ".zip" unless it has a suffix of letters."""
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_encode_value(tree, "", arrays), allow_nan=False)
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"the {kind}'s plain data exceeds {MAX_JSON_BYTES // 2**20} MiB")
    if isinstance(file, str | os.PathLike):
        with open_atomically(_add_suffix(Path(file))) as stream:
            _write_zip(stream, kind, text, arrays)
    else:
        _write_zip(file, kind, text, arrays)


def read_archive(file: File, kind: str) -> Any:
    """The tree in a file of this kind, in the present format, or a CheckpointError."""
    if not isinstance(file, str | os.PathLike):
        return _read_zip(file, kind, "the file")
    path = _add_suffix(Path(file))
    if not path.exists() and Path(file).is_file():
        path = Path(file)
    with path.open("rb") as stream:
        return _read_zip(stream, kind, str(path))


def check_storable(tree: Any) -> None:
    """Raise TypeError if `write_archive` would."""
    _encode_value(tree, "", {})


def _add_suffix(path: Path) -> Path:
    return path if path.suffix[1:].isalpha() else path.with_name(path.name + ".zip")


def _write_zip(stream: IO[bytes], kind: str, text: str, arrays: dict[str, np.ndarray]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same tree gives the same bytes.
        archive.writestr(zipfile.ZipInfo("tree.json"), text)
        for index, shard in enumerate(_iterate_shards(arrays)):
            name = _SHARD.format(index)
            archive.writestr(zipfile.ZipInfo(name), safetensors.numpy.save(shard))
        header = {
            "format": FORMAT,
            "version": VERSION,
            "kind": kind,
            "crc": _get_checksums(archive),
        }
        archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header))


def _get_checksums(archive: zipfile.ZipFile) -> dict[str, int]:
    members = (member for member in archive.infolist() if not member.filename.endswith("/"))
    return {member.filename: member.CRC for member in members if member.filename != "header.json"}


def _iterate_shards(arrays: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, array in arrays.items():
        if shard and size + array.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = np.asarray(array, order="C")
        size += array.nbytes
    yield shard


def _encode_value(value: Any, key_path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The JSON form of `value`. Its arrays are moved to `arrays`."""
    if isinstance(value, torch.Tensor):
        return {"$": "tensor", "value": _store_array(value.numpy(force=True), key_path, arrays)}
    if isinstance(value, np.ndarray | np.number | np.bool_):
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"$": tag, "value": _store_array(np.asarray(value), key_path, arrays)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | deque):
        items = [
            _encode_value(item, f"{key_path}/{index}", arrays) for index, item in enumerate(value)
        ]
        return {"$": "tuple", "value": items} if isinstance(value, tuple) else items
    if not isinstance(value, Mapping):
        raise TypeError(f"{key_path} cannot be stored as data: it is a {type(value).__name__}")
    items = [(key, _encode_value(item, f"{key_path}/{key}", arrays)) for key, item in value.items()]
    if all(isinstance(key, str) and key != "$" for key in value):
        return dict(items)
    return {
        "$": "dict",
        "value": [[_encode_value(key, key_path, arrays), item] for key, item in items],
    }


def _store_array(array: np.ndarray, key_path: str, arrays: dict[str, np.ndarray]) -> list[str]:
    """Add the array, split along its first axis if it is large, and return its chunks' names."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{key_path} cannot be stored as data: its dtype is {array.dtype}")
    count = min(math.ceil(array.nbytes / SHARD_BYTES), len(array)) if array.ndim else 1
    chunks = np.array_split(array, count) if count > 1 else [array]
    named = {f"{key_path}#{len(arrays) + index}": chunk for index, chunk in enumerate(chunks)}
    arrays.update(named)
    return list(named)


def _read_zip(stream: IO[bytes], kind: str, label: str) -> Any:
    try:
        with zipfile.ZipFile(stream) as archive:
            version = _read_version(archive, kind)
            tree = _decode_value(
                json.loads(_read_member(archive, "tree.json")), _ShardReader(archive)
            )
            return migrate_tree(tree, kind, version)
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {label}: {error}") from None
    except (
        *DESERIALIZATION_ERRORS,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        raise CheckpointError(
            f"cannot load {label}: it is corrupt, truncated or not a {FORMAT} file ({error})"
        ) from error


def _read_version(archive: zipfile.ZipFile, kind: str) -> int:
    """The format version, from a header that fits `kind` and the other members."""
    names = archive.namelist()
    if "_stable_baselines3_version" in names:
        raise CheckpointError(
            "it is a Stable-Baselines3 file, which holds pickles. If you trust it, load it with "
            "its own algorithm and pass that model as baseline="
        )
    header = json.loads(_read_member(archive, "header.json"))
    if header["format"] != FORMAT:
        raise CheckpointError(f"it is not a {FORMAT} file")
    if header["version"] > VERSION:
        raise CheckpointError(
            f"its format version {header['version']} is newer than this release's {VERSION}: "
            f"upgrade {FORMAT}"
        )
    if header["kind"] != kind:
        raise CheckpointError(f"it holds a saved {header['kind']!s:.40}, not a saved {kind}")
    if header["crc"] != _get_checksums(archive) or len(set(names)) != len(names):
        raise CheckpointError("it is corrupt, or was altered after it was saved")
    # The file's arrays and the agent's copy of them are both in memory for a moment.
    required = 2 * sum(member.file_size for member in archive.infolist())
    if required > (free := psutil.virtual_memory().available):
        raise CheckpointError(f"it needs {required / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free")
    return header["version"]


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    member = archive.getinfo(name)
    if name.endswith(".json") and member.file_size > MAX_JSON_BYTES:
        raise CheckpointError(f"its {name} exceeds {MAX_JSON_BYTES // 2**20} MiB")
    # A member that a user compressed is read unless it could be a zip bomb.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not is_bounded or member.file_size > max(100 * member.compress_size, _ALWAYS_INFLATED_BYTES):
        raise CheckpointError(f"its {name} is compressed in a way that this format does not use")
    with archive.open(member) as stream:
        return stream.read(member.file_size)


class _ShardReader:
    """Reads a shard only when a chunk of it is needed, so that few are in memory at once."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._shards_read = archive, 0
        self._unused: dict[str, np.ndarray] = {}

    def read_array(self, names: list[str]) -> np.ndarray:
        first = self._pop_chunk(names[0])
        if len(names) == 1:
            return first
        # No later chunk is longer than the first.
        array, end = np.empty((len(first) * len(names), *first.shape[1:]), first.dtype), 0
        for chunk in chain([first], map(self._pop_chunk, names[1:])):
            array[end : end + len(chunk)] = chunk
            end += len(chunk)
        return array[:end]

    def _pop_chunk(self, name: str) -> np.ndarray:
        while name not in self._unused:
            shard = _read_member(self._archive, _SHARD.format(self._shards_read))
            self._unused |= safetensors.numpy.load(shard)
            self._shards_read += 1
        return self._unused.pop(name)


def _decode_value(node: Any, arrays: _ShardReader) -> Any:
    match node:
        case {"$": "array" | "scalar" | "tensor" as tag, "value": names}:
            array = arrays.read_array(names)
            if tag == "tensor":
                return torch.from_numpy(array)
            return array if tag == "array" else array[()]
        case {"$": "float", "value": text}:
            return float(text)
        case {"$": "tuple", "value": items}:
            return tuple(_decode_value(items, arrays))
        case {"$": "dict", "value": pairs}:
            return dict(_decode_value(pairs, arrays))
        case {"$": tag}:
            raise ValueError(f"unknown tag {tag!r:.40}")
        case dict():
            return {key: _decode_value(item, arrays) for key, item in node.items()}
        case list():
            return [_decode_value(item, arrays) for item in node]
    return node
