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
    """Return a function that loads a `.pte` directly in ExecuTorch, with full verification."""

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

        # The method borrows memory from the program and its bytes, so they must outlive it.
        forward.owners = program, content
        return forward

    return load


@pytest.fixture(scope="session")
def phone_with():
    """Return a function from `Settings` to one shared process, so files share a weight cache."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda settings: stack.enter_context(Phone(settings)))


@pytest.fixture(params=["x86_64", "cortex-a76"])
def on_phone(request, phone_with):
    """Run the test's `xnnpack` programs through C++'s `Module`, with the phones' settings."""
    with running_on(phone := phone_with(Settings(request.param))):
        yield phone


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Return a function that runs `lowerdeck` in an empty folder, in this process for speed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


class Scorer(nn.Module):
    """A model with integer and float inputs, and an embedding, which XNNPACK does not run."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 3)

    def forward(self, tokens, offsets):
        return self.head(self.embed(tokens) + offsets).tanh()


@pytest.fixture(scope="session")
def scorer():
    """Return a small model, inputs for it, and its result."""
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
