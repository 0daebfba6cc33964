import pytest

from lowerdeck.testing import random_model


@pytest.mark.parametrize("seed", range(40))
def test_random_model_matches_pytorch_over_two_calls(check, seed):
    model, inputs = random_model(seed)
    check(model, *inputs, then=[inputs], fallbacks=None)
