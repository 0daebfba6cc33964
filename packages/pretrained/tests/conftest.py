"""Small models as folders, the command, and ExecuTorch's own runner for language models."""

import pytest
import torch
from click.testing import CliRunner
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

from lowerdeck.cli import main
from models.checkpoints import save_checkpoint


@pytest.fixture
def folder(tmp_path):
    """Return the folder into which `saved` puts a model."""
    return tmp_path / "checkpoint"


@pytest.fixture
def saved(folder):
    """Return a function that saves a small model of a class into `folder`, and returns it."""
    return lambda class_name, **changes: save_checkpoint(folder, class_name, **changes)


@pytest.fixture
def output(tmp_path):
    """Return the path of a file in an empty folder."""
    (tmp_path / "app").mkdir()
    return tmp_path / "app" / "model.pte"


@pytest.fixture
def pretrained(folder, output):
    """Return a function that runs the command, by default on `folder`, and returns its text."""

    def run(*options, model=folder, target="xnnpack", output=output, status=0):
        arguments = ["pretrained", model, "--target", target, "-o", output, *options]
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


class StockRunner:
    """`TextLLMRunner` on a file and the tokenizer beside it, which decodes greedily."""

    def __init__(self, path):
        self._runner = TextLLMRunner(str(path), str(path.with_name("tokenizer.json")))
        self.reset = self._runner.reset

    def generate(self, prompt, count):
        pieces = []
        config = GenerationConfig(max_new_tokens=count, temperature=0.0, echo=False)
        self._runner.generate(prompt, config, token_callback=pieces.append)
        return "".join(pieces)


@pytest.fixture
def stock_runner():
    return StockRunner


@pytest.fixture
def greedy():
    """Return a function that gives the tokens with which `transformers` continues some tokens."""

    def generate(model, tokens, count):
        ids = torch.tensor([tokens])
        result = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )
        return result[0, len(tokens) :].tolist()

    return generate
