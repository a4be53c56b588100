"""The container: trees round-trip, and an invalid file is rejected with the reason."""

import errno
import io
import json
import math
import os
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch

from klr_rl.agents.checkpoint import archive
from klr_rl.agents.checkpoint.archive import CheckpointError, read_archive, write_archive


def write_members(tree):
    stream = io.BytesIO()
    write_archive(stream, "thing", tree)
    with zipfile.ZipFile(stream) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def zip_members(members, compression=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as opened:
        for name, content in members.items():
            opened.writestr(name, content)
    return stream


def test_tree_round_trips_with_types():
    tree = {
        "plain": [None, True, 2**100, -0.1, "é", -math.inf, math.nan, (1, [2])],
        "keys": {0: "number", "0": "text", "$": "mark"},
        "arrays": [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.zeros((0, 3)), np.array(True)],
        "scalar": np.float32(0.1),
        "tensor": torch.tensor([[1.5]], dtype=torch.float64),
    }
    assert repr(read_archive(zip_members(write_members(tree)), "thing")) == repr(tree)


def test_large_array_is_split_into_safetensors_shards(monkeypatch):
    monkeypatch.setattr(archive, "SHARD_BYTES", 1000)
    array = np.random.default_rng(0).random((700, 3))
    members = write_members({"big": array})
    shards = [safetensors.numpy.load(v) for k, v in members.items() if k.endswith(".safetensors")]
    assert len(shards) > 10
    assert sum(piece.size for shard in shards for piece in shard.values()) == array.size
    np.testing.assert_array_equal(read_archive(zip_members(members), "thing")["big"], array)


@pytest.mark.parametrize(
    ("argument", "written"),
    [("a", "a.zip"), ("beta0.5", "beta0.5.zip"), ("a.zip", "a.zip"), ("new/b.pkl", "new/b.pkl")],
)
def test_path_gains_zip_unless_suffix_is_alphabetic(tmp_path, argument, written):
    write_archive(tmp_path / argument, "thing", 7)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / written]
    assert read_archive(str(tmp_path / argument), "thing") == 7


def test_failed_write_keeps_previous_file(tmp_path, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_archive(tmp_path / "a.zip", "thing", "old")
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(OSError, match=r"a\.zip: No space left"):
        write_archive(tmp_path / "a.zip", "thing", "new")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.zip"]
    assert read_archive(tmp_path / "a.zip", "thing") == "old"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": archive.VERSION + 1}, "newer"),
        ({"format": "other"}, "not a klr_rl file"),
        ({"kind": "replay buffer"}, "holds a saved replay buffer"),
    ],
)
def test_header_is_validated(change, reason):
    members = write_members(1)
    members["header.json"] = json.dumps(json.loads(members["header.json"]) | change)
    with pytest.raises(CheckpointError, match=reason):
        read_archive(zip_members(members), "thing")


def test_checksum_detects_edited_member():
    members = write_members({"gamma": 0.99}) | {"tree.json": '{"gamma": 0.89}'}
    with pytest.raises(CheckpointError, match="altered"):
        read_archive(zip_members(members), "thing")


def test_read_rejects_file_that_exceeds_memory(monkeypatch):
    members = write_members(np.zeros((1, 10**7), np.uint8))
    with pytest.raises(CheckpointError, match="compressed"):
        read_archive(zip_members(members), "thing")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**7))
    with pytest.raises(CheckpointError, match="GB is free"):
        read_archive(zip_members(members, zipfile.ZIP_STORED), "thing")


def test_read_uses_path_without_suffix_only_if_zip_is_missing(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.zip"):
        read_archive(tmp_path / "a", "thing")
    with (tmp_path / "a").open("wb") as stream:
        write_archive(stream, "thing", "no suffix")
    assert read_archive(tmp_path / "a", "thing") == "no suffix"
    write_archive(tmp_path / "a", "thing", "suffix")
    assert read_archive(tmp_path / "a", "thing") == "suffix"


def test_one_letter_suffix_is_kept(tmp_path):
    write_archive(tmp_path / "a.z", "thing", 7)
    assert (tmp_path / "a.z").is_file()


def test_shards_are_filled_up_to_shard_bytes(monkeypatch):
    monkeypatch.setattr(archive, "SHARD_BYTES", 16)
    members = write_members([np.zeros(size, np.uint8) for size in (8, 8, 8, 8, 1, 20)])
    shards = [safetensors.numpy.load(v) for k, v in members.items() if k.endswith(".safetensors")]
    assert [sum(x.size for x in shard.values()) for shard in shards] == [16, 16, 11, 10]


def test_json_size_limit_applies_to_writing_and_reading(monkeypatch):
    members = write_members("x" * 2**20)
    monkeypatch.setattr(archive, "MAX_JSON_BYTES", 2**20)
    with pytest.raises(ValueError, match="exceeds 1 MiB"):
        write_members("x" * 2**20)
    with pytest.raises(CheckpointError, match=r"tree\.json exceeds 1 MiB"):
        read_archive(zip_members(members), "thing")


@pytest.mark.parametrize("value", [print, np.array(["text"])], ids=["function", "strings"])
def test_write_names_key_path_of_unsupported_value(value):
    with pytest.raises(TypeError, match="/a/0 cannot be stored"):
        write_members({"a": [value]})


def test_read_accepts_recompressed_zip_with_directory_entries():
    members = write_members(np.zeros(10**6, np.uint8)) | {"arrays/": b""}
    assert read_archive(zip_members(members), "thing").shape == (10**6,)
    with pytest.raises(CheckpointError, match="compressed"):
        read_archive(zip_members(members, zipfile.ZIP_BZIP2), "thing")


def test_read_rejects_truncated_file():
    content = zip_members(write_members(1)).getvalue()
    with pytest.raises(CheckpointError, match="truncated"):
        read_archive(io.BytesIO(content[:-30]), "thing")


def test_memory_check_requires_twice_file_size(monkeypatch):
    members = write_members(np.zeros(10**5, np.uint8))
    memory = SimpleNamespace(available=2 * sum(map(len, members.values())))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert read_archive(zip_members(members), "thing").size == 10**5
    memory.available -= 1
    with pytest.raises(CheckpointError, match=r"needs 0\.0 GB, and 0\.0 GB is free"):
        read_archive(zip_members(members), "thing")
