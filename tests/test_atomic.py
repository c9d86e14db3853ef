import os
import stat
from pathlib import Path

import pytest

from memopt.atomic import atomic_write


def write(path, content=b"new"):
    with atomic_write(Path(path)) as file:
        file.write(content)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def old():
    Path("old").write_bytes(b"old")
    return Path("old")


def test_a_failure_keeps_the_old_file_and_leaves_no_other(old):
    with pytest.raises(KeyboardInterrupt), atomic_write(old) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (old.read_bytes(), os.listdir()) == (b"old", ["old"])


def test_a_private_file_is_private_throughout(old):
    old.chmod(0o600)
    with atomic_write(old):
        assert [stat.S_IMODE(path.stat().st_mode) for path in Path().iterdir()] == [0o600] * 2
    assert stat.S_IMODE(old.stat().st_mode) == 0o600


def test_a_new_file_gets_the_usual_permissions(old):
    write("new")
    assert Path("new").stat().st_mode == old.stat().st_mode


def test_a_read_only_file_is_refused(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to any file
    with pytest.raises(PermissionError, match="old"):
        write(old)
    assert old.read_bytes() == b"old"


@pytest.mark.parametrize("target", ["old", "absent"])
def test_a_link_is_written_through(old, target):
    Path("link").symlink_to(target)
    write("link")
    assert Path("link").is_symlink()
    assert Path(target).read_bytes() == b"new"


def test_standard_output_keeps_its_order(capfd):
    Path("link").symlink_to("/dev/stdout")
    os.write(1, b"before ")
    write("/dev/stdout")
    write("link", b" linked")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before new linked after"


def test_a_pipe_stays_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write("pipe")
        assert reader.read() == b"new"
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("name", ["gone/file", "old/file", "folder", "loop"])
def test_an_error_names_the_path_that_was_given(old, name):
    os.mkdir("folder")
    os.symlink("loop", "loop")
    with pytest.raises(OSError) as caught:
        write(name)
    assert caught.value.filename == name


def test_the_longest_name():
    write("é" * 127)
    assert os.listdir() == ["é" * 127]


def test_two_writers_do_not_mix(old):
    with atomic_write(old) as file:
        write(old, b"second, and longer")
        file.write(b"first")
    assert old.read_bytes() == b"first"
