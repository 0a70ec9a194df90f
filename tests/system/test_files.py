"""What the rest of Treadle expects of files, on whichever system this runs."""

import mmap
import os
import time

import pytest

from treadle.system import files

# Windows would translate the first in a text file, and take the second for its end.
CONTENT = b"a\nb\x1ac"


def test_one_opening_has_the_lock_and_others_can_still_read(tmp_path):
    (path := tmp_path / "locked").write_bytes(CONTENT)
    with open(path, "ab", opener=files.open_shared) as first, open(path, "ab", opener=files.open_shared) as second:
        assert files.try_lock(first.fileno())
        assert not files.try_lock(second.fileno())
        with open(path, "rb", opener=files.open_shared) as reader:
            assert reader.read() == CONTENT
        files.unlock(first.fileno())
        assert files.try_lock(second.fileno())
        second.close()
        assert files.try_lock(first.fileno())


def test_a_shared_file_is_appended_to_and_renamed_while_it_is_open(tmp_path):
    (path := tmp_path / "größe 日本").write_bytes(CONTENT)
    with open(path, "a+b", opener=files.open_shared) as file:
        file.seek(0)
        file.write(CONTENT)
        file.flush()
        path.replace(tmp_path / "renamed")
    assert (tmp_path / "renamed").read_bytes() == 2 * CONTENT


def test_parts_come_back_as_they_were_written_to_a_private_folder(tmp_path):
    assert files.make_private_folder(tmp_path / "own")
    path = str(tmp_path / "own" / "piece")
    with open(path, "wb", opener=files.open_private) as file:
        assert files.write_parts(file.fileno(), [memoryview(CONTENT), memoryview(b"end")]) == len(CONTENT) + 3
    parts = [bytearray(2), bytearray(len(CONTENT) + 1)]
    with open(path, "rb", opener=files.open_private) as file:
        assert files.is_own(file.fileno())
        assert files.read_parts(file.fileno(), [memoryview(part) for part in parts]) == len(CONTENT) + 3
    assert b"".join(parts) == CONTENT + b"end"


def test_a_mapping_keeps_its_content_whether_or_not_its_file_can_be_deleted(tmp_path):
    (path := tmp_path / "mapped").write_bytes(CONTENT)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        assert files.delete_unless_busy(path) != path.exists()
        assert mapping[:] == CONTENT
    assert files.delete_unless_busy(path)
    assert not path.exists()


def test_only_what_is_within_a_folder_is_opened(tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    for path in (folder / "inside", tmp_path / "allowed too"):
        path.write_bytes(CONTENT)
    with os.fdopen(files.open_within(folder, folder / ".." / "allowed" / "inside"), "rb") as file:
        assert file.read() == CONTENT
    assert files.open_within(folder, folder / ".." / "allowed too") is None
    with pytest.raises(FileNotFoundError):
        files.open_within(folder, folder / "missing")


def test_a_file_url_gives_its_path_unless_it_is_of_another_host(tmp_path):
    path = tmp_path / "größe 100%.png"
    assert files.path_of_url(path.as_uri()) == path
    assert files.path_of_url(files.EXAMPLE_URL).is_absolute()
    assert files.path_of_url("file://host/share/image.png") is None
    assert files.path_of_url("file:////host/share/image.png") is None


def test_a_sparse_file_has_its_size_and_zeros(tmp_path):
    files.create_sparse(path := tmp_path / "sparse", 1 << 20)
    assert path.read_bytes() == bytes(1 << 20)


def test_a_change_shows_even_if_the_time_of_the_write_is_set_back(tmp_path):
    (path := tmp_path / "weights").write_bytes(CONTENT)
    status = path.stat()
    before = files.changed_ns(path, status)
    # Longer than a tick of the file system's clock.
    time.sleep(0.05)
    path.write_bytes(CONTENT.upper())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert files.changed_ns(path, path.stat()) > before
