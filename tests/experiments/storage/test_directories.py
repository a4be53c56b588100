from klr_rl.experiments.storage.directories import lock_directory
from klr_rl.utils.file_io import PARTIAL_FILES


def test_lock_directory_removes_only_its_own_partial_files(tmp_path):
    user_files = [tmp_path / name for name in (".lock", ".notes.partial")]
    leftover = tmp_path / PARTIAL_FILES.replace("*", "0")
    for path in (*user_files, leftover):
        path.write_text("content")
    with lock_directory(tmp_path):
        assert not leftover.exists()
    assert [path.read_text() for path in user_files] == ["content"] * 2
