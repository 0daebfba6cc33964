"""Fixtures that compile for TOSA, run the file on the reference model, and look inside it."""

import pytest
import torch

from lowerdeck import testing
from lowerdeck_tosa import reader


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    """The bytes that a program saves."""
    path = tmp_path_factory.mktemp("saved") / "model.tosa"

    def save(program):
        program.save(path)
        return path.read_bytes()

    return save


@pytest.fixture(scope="session")
def check(file_of):
    """Asserts that the file matches PyTorch, and counts the TOSA operators that ran."""

    def compare(model, *inputs, **options):
        program = testing.check(model, *inputs, target="tosa", **options)
        return reader.read(file_of(program)).operators

    return compare
