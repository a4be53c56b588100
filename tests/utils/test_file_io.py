import pytest

from klr_rl.utils.file_io import is_own_output, open_atomically, open_output


def test_open_atomically_keeps_the_old_file_after_an_exception(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyError), open_atomically(path) as stream:
        stream.write(b"new")
        raise KeyError
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_is_own_output_excludes_copies_and_edited_files(tmp_path):
    path, copy = tmp_path / "output", tmp_path / "copy"
    with open_output(path) as stream:
        stream.write(b"result")
    copy.write_bytes(b"result")
    assert (is_own_output(path), is_own_output(copy)) == (True, False)
    path.write_bytes(b"edited")
    with pytest.raises(FileExistsError), open_output(path):
        pass
