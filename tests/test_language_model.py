"""A Llama from `transformers` with its static cache, as the example compiles and runs it."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lowerdeck as ld
from examples.language_model import Generator, NextToken, calibration_batches, export_methods
from lowerdeck.verification import relative_error


def test_prefill_and_decode_share_their_cache(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2
    )
    model = NextToken(LlamaForCausalLM(config), context=24).eval().requires_grad_(False)
    methods, path = export_methods(model, longest_prompt=16), tmp_path / "model.pte"
    ld.compile(methods, target="xnnpack").save(path)
    assert path.stat().st_size < 1.3 * sum(weight.nbytes for weight in model.parameters())

    ours, theirs = Generator.load(path), Generator(model, model)
    for prompt in ([5, 80, 3, 41, 7], [9], list(range(16))):
        assert ours.generate(prompt, 8)[0] == theirs.generate(prompt, 8)[0]
    text = list(range(40, 60))
    assert ours.perplexity(text) == pytest.approx(theirs.perplexity(text), rel=1e-4)


def test_calibrating_prefill_serves_decode(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 99}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=1, tie_word_embeddings=True
    )
    # The cache is large enough for attention to read only its filled part, in a nested graph.
    model = NextToken(LlamaForCausalLM(config), context=2048).eval().requires_grad_(False)
    methods, texts = export_methods(model, longest_prompt=64), torch.randint(99, (9, 128)).tolist()
    generators = []
    for index, calibration in enumerate([None, {"prefill": calibration_batches(texts[1:])}]):
        quantize = ld.Quantize("dynamic-int4", calibration)
        ld.compile(methods, target="xnnpack", quantize=quantize).save(tmp_path / f"{index}.pte")
        generators.append(Generator.load(tmp_path / f"{index}.pte"))
    calls = [
        (torch.tensor([[token]]), torch.tensor([at])) for at, token in enumerate(texts[0][:32])
    ]
    plain, calibrated, expected = (
        torch.cat([step(*call).clone() for call in calls])
        for step in (*(each.decode for each in generators), model)
    )
    assert relative_error(calibrated, expected) < 0.9 * relative_error(plain, expected)
