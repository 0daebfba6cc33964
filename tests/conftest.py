"""What the integration tests share: the stock runtime, the command line and a small model."""

import contextlib
import functools

import pytest
import torch
from click.testing import CliRunner
from executorch.extension.pybindings import portable_lib
from torch import nn

from lowerdeck.cli import main
from phone.process import Phone, Settings
from phone.runner import running_on


@pytest.fixture(scope="session")
def load_in_runtime():
    """Loads a `.pte` as an application does, with nothing of ours between, fully verified."""

    def load(path, source="file"):
        checks = {"program_verification": portable_lib.Verification.InternalConsistency}
        if source == "file":
            content = str(path)
            program = portable_lib._load_program(content, **checks)
        else:
            content = path.read_bytes()
            program = portable_lib._load_program_from_buffer(content, **checks)
        method = program.load_method("forward")

        def forward(*inputs):
            return method(list(inputs))

        # The method borrows from both.
        forward.owners = program, content
        return forward

    return load


@pytest.fixture(scope="session")
def phone_with():
    """Gives the one process for some `Settings`, so that files meet in its weight cache."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda settings: stack.enter_context(Phone(settings)))


@pytest.fixture(params=["x86_64", "cortex-a76"])
def on_phone(request, phone_with):
    """Runs the test's `xnnpack` programs through C++'s `Module`, with the phones' settings."""
    with running_on(phone := phone_with(Settings(request.param))):
        yield phone


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `lowerdeck` in an empty folder, in this process, as a new one takes seconds to start."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


class Scorer(nn.Module):
    """Takes integers and floats, and has one operator that XNNPACK does not run: the lookup."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, tokens, offsets):
        return self.head(self.embed(tokens) + offsets).tanh()


@pytest.fixture(scope="session")
def scorer():
    """A small model, inputs for it, and its answer."""
    torch.manual_seed(0)
    model = Scorer().eval().requires_grad_(False)
    inputs = torch.tensor([[1, 7], [9, 0]]), torch.randn(2, 2, 4)
    return model, inputs, model(*inputs)


@pytest.fixture(scope="session")
def scorer_pt2(scorer, tmp_path_factory):
    model, inputs, _ = scorer
    path = tmp_path_factory.mktemp("exported") / "scorer.pt2"
    torch.export.save(torch.export.export(model, inputs), path)
    return path
