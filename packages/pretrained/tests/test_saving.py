"""The files beside a compiled model never harm those of another."""

import json

import pytest
import torch

import lowerdeck as ld
from lowerdeck_pretrained import CompiledModel


@pytest.fixture(scope="module")
def program():
    return ld.compile(torch.nn.ReLU(), (torch.zeros(2),), "xnnpack")


@pytest.fixture
def save(program, tmp_path):
    """Return a function that saves a model with this tokenizer, and returns where that lies."""

    def run(name, tokenizer, others=()):
        files = {"tokenizer.json": tokenizer, **dict.fromkeys(others, tokenizer)}
        CompiledModel(program, None, {}, files).save(tmp_path / name)
        found = json.loads((tmp_path / f"{name}.json").read_text())["files"]["tokenizer.json"]
        assert (tmp_path / found).read_bytes() == tokenizer
        return found

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_second_models_tokenizer_gets_that_models_name(save, tmp_path):
    assert save("chat.pte", b"one") == "tokenizer.json"
    assert save("search.pte", b"two") == "search.tokenizer.json"
    assert save("search.pte", b"three") == "search.tokenizer.json"
    assert (tmp_path / "tokenizer.json").read_bytes() == b"one"


def test_replacing_a_model_replaces_its_side_files(save, tmp_path):
    save("model.pte", b"one", others=["chat_template.jinja"])
    assert save("model.pte", b"two") == "tokenizer.json"
    assert set(contents(tmp_path)) == {"model.pte", "model.pte.json", "tokenizer.json"}


def test_a_tokenizer_that_two_models_share_outlasts_one_of_them(save, tmp_path):
    assert save("large.pte", b"one") == save("small.pte", b"one") == "tokenizer.json"
    assert save("large.pte", b"two") == "large.tokenizer.json"
    assert (tmp_path / "tokenizer.json").read_bytes() == b"one"


@pytest.mark.parametrize("was_there", [True, False], ids=["put there before", "edited after"])
def test_a_file_of_the_users_is_never_replaced(save, tmp_path, was_there):
    if not was_there:
        save("model.pte", b"one")
    (tmp_path / "tokenizer.json").write_bytes(b"own")
    save("model.pte", b"own")
    assert save("model.pte", b"two") == "model.tokenizer.json"
    (tmp_path / "model.tokenizer.json").write_bytes(b"own too")
    with pytest.raises(ld.LowerdeckError, match="was not written for it"):
        save("model.pte", b"three")
    assert (tmp_path / "tokenizer.json").read_bytes() == b"own"


def test_a_failed_save_changes_nothing(save, tmp_path):
    save("model.pte", b"one")
    (tmp_path / "model.pte").unlink()
    (tmp_path / "model.pte").mkdir()
    before = contents(tmp_path)
    with pytest.raises(ld.LowerdeckError, match="it is a folder"):
        save("model.pte", b"two", others=["vocab.txt"])
    assert contents(tmp_path) == before
