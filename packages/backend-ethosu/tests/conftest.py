"""Fixtures that check a program against Arm's TOSA reference model and against PyTorch."""

import pytest
import torch

from lowerdeck import testing
from tests.ethosu_reference import beside_reference_model


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["ethos-u55-128", "ethos-u85-256"])
def target(request):
    return request.param


@pytest.fixture(scope="session")
def check():
    def compare(model, *inputs, **options):
        with beside_reference_model() as compared:
            program = testing.check(model, *inputs, **options)
        assert compared, "nothing ran on the NPU"
        return program

    return compare
