"""Saving an artifact that is a folder never destroys a user's files."""

from pathlib import Path

import pytest

from lowerdeck import LowerdeckError
from lowerdeck.backend import Artifact, Memory, StreamedFiles

FIRST = {"model.c": b"one\n", "kernels/a.h": b"a\n"}
SECOND = {"model.c": b"two\n", "kernels/b.h": b"b\n"}


def save(files, path):
    Artifact([], Memory(0, 0, 0), files=files).save(path)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_saving_again_gives_what_a_first_save_does(tmp_path):
    (tmp_path / "again").mkdir()
    save(FIRST, tmp_path / "again")
    (tmp_path / "again/model.c").write_bytes(b"one\r\n")
    save(SECOND, tmp_path / "again")
    save(SECOND, tmp_path / "once")
    assert contents(tmp_path / "again") == contents(tmp_path / "once")
    assert contents(tmp_path / "once").items() >= SECOND.items()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "once"]


@pytest.mark.parametrize("name", ["main.c", "model.c", "kernels/.mine"])
def test_added_and_edited_files_are_never_destroyed(tmp_path, name):
    save(FIRST, tmp_path / "out")
    (tmp_path / "out" / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(LowerdeckError, match=f"edited since: {name}. Move them out"):
        save(SECOND, tmp_path / "out")
    assert contents(tmp_path) == before


def test_paths_that_cannot_hold_a_folder_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    problems = {"../file": "it is a file", "a/b": "No such file", ".": "working directory"}
    for name, problem in problems.items():
        with pytest.raises(LowerdeckError, match=problem):
            save(FIRST, Path(name))
    assert contents(tmp_path) == {"file": b"mine"}


@pytest.mark.parametrize("method", ["open", "write_bytes", "rename"])
def test_a_failed_save_keeps_the_earlier_folder(tmp_path, monkeypatch, method):
    save(FIRST, tmp_path / "out")
    before, original = contents(tmp_path), getattr(Path, method)

    def fail_on_new_files(self, *arguments, **options):
        if ".partial" in str(self):
            raise OSError(28, "No space left on device")
        return original(self, *arguments, **options)

    monkeypatch.setattr(Path, method, fail_on_new_files)
    with pytest.raises(LowerdeckError, match="No space left"):
        save(SECOND, tmp_path / "out")
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_streamed_files_are_saved_as_their_joined_parts(tmp_path):
    class Lines:
        def __len__(self):
            return 6

        def __iter__(self):
            return iter([b"a\n", b"b\n", b"c\n"])

    files = StreamedFiles({"big.h": [b"first\n", Lines(), b"last\n"], "model.c": [b"one\n"]})
    assert files == {"big.h": b"first\na\nb\nc\nlast\n", "model.c": b"one\n"}
    assert Artifact([], Memory(0, 0, 0), files=files).size == 21
    save(files, tmp_path / "streamed")
    save(dict(files), tmp_path / "whole")
    assert contents(tmp_path / "streamed") == contents(tmp_path / "whole")
