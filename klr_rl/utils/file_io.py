"""Write files so that SIGKILL or a full disk leaves the last good one, and spare users' files."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

PARTIAL_FILES = ".klr-*.partial"  # What SIGKILL during a write leaves behind.
MANIFEST = ".klr-outputs"  # The digests of the outputs that commands wrote in a directory.


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose contents replace `path` only once they are all on the disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_FILES.replace("*", os.urandom(8).hex()))
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as stream:
        stream.write(content)


def is_own_output(path: Path) -> bool:
    """Whether `path` is a file that `open_output` wrote, and that was not edited since."""
    manifest = path.with_name(MANIFEST)
    if path.is_symlink() or not (path.is_file() and manifest.is_file()):
        return False
    return _compute_digest(path) in manifest.read_bytes().splitlines()


def check_replaceable(path: Path) -> None:
    """Raise FileExistsError if writing `path` would replace anything but an unedited output."""
    if os.path.lexists(path) and not is_own_output(path):
        raise FileExistsError(
            f"{path} exists, and klr did not write it or it was edited since: "
            "remove it, or choose another path"
        )


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """`open_atomically` for a command's output, which may replace only an earlier output."""
    check_replaceable(path)
    with open_atomically(path) as stream:
        yield stream
    if not is_own_output(path):
        with path.with_name(MANIFEST).open("ab") as manifest:
            manifest.write(_compute_digest(path) + b"\n")


def _compute_digest(path: Path) -> bytes:
    """Of the name too, so that a user's copy of an output under another name is protected."""
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.sha256(os.fsencode(path.name)))
    return digest.hexdigest().encode()
