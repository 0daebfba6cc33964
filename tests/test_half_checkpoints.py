"""A float16 or bfloat16 checkpoint runs in float32, keeps its types, and can be quantized."""

import copy

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close, check

both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def llama(dtype, is_tied=False):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 128}
    config = LlamaConfig(
        num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=is_tied, **sizes
    )
    model = Logits(AutoModelForCausalLM.from_config(config, dtype=dtype)).eval()
    return model, torch.randint(128, (1, 8))


def cnn(dtype):
    norm = nn.BatchNorm2d(16)
    norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(3, 16, 3), norm, nn.ReLU(), nn.Conv2d(16, 8, 1)).eval().to(dtype)


@pytest.mark.parametrize(("dtype", "is_tied"), [(torch.float16, False), (torch.bfloat16, True)])
def test_a_checkpoint_makes_the_calls_of_the_float32_model_in_a_smaller_file(dtype, is_tied):
    model, ids = llama(dtype, is_tied)
    in_float32 = copy.deepcopy(model).float()
    program, wide = (ld.compile(each, (ids,), "xnnpack") for each in (model, in_float32))
    assert program.report.file_bytes < 0.8 * wide.report.file_bytes
    assert program.report.delegate_calls == wide.report.delegate_calls
    calls = [sum(each.report.kernel_calls.values()) for each in (program, wide)]
    assert calls[0] == calls[1] + 1
    assert_close(program.run(ids), wide.run(ids).to(dtype), torch.finfo(dtype).eps / 10)
    assert program.verify().ok


@pytest.mark.parametrize(
    ("dtype", "scheme"), [(torch.bfloat16, "dynamic-int8"), (torch.float16, "dynamic-int4")]
)
def test_a_checkpoint_can_be_quantized(dtype, scheme):
    model, ids = llama(dtype)
    program = ld.compile(model, (ids,), "xnnpack", quantize=ld.Quantize(scheme))
    assert program.report.quantization.arithmetic_share > 0.8
    with torch.no_grad():
        assert_close(program.run(ids), model(ids), 0.03 if scheme == "dynamic-int8" else 0.15)
    assert {weight.dtype for weight in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    ("target", "io"),
    [
        ("xnnpack", None),
        ("xnnpack", "int8"),
        ("tosa", None),
        ("ethos-u55-128", None),
        ("hifi4", None),
        ("litert", None),
        ("tflite-micro", "int8"),
    ],
)
def test_static_quantization_takes_and_gives_the_models_type(target, io):
    batches = [(torch.randn(1, 3, 8, 8).bfloat16(),) for _ in range(8)]
    quantize = ld.Quantize("int8", batches, io=io)
    program = check(
        cnn(torch.bfloat16), *batches[0], target=target, quantize=quantize, fallbacks=None
    )
    assert program.verify(per_layer=True).ok


@both_types
def test_filters_with_a_folded_norm_are_stored_in_16_bits(dtype):
    x = torch.randn(1, 3, 8, 8)
    program = check(cnn(dtype), x.to(dtype), target="xnnpack", fallbacks=["cast"], tolerance=1e-2)
    wide = ld.compile(cnn(torch.float32), (x,), "xnnpack")
    assert program.report.file_bytes <= wide.report.file_bytes


@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_weights_beyond_the_range_of_float16_keep_their_values(factor):
    layer = nn.Linear(16, 16, bias=False).requires_grad_(False)
    layer.weight *= factor
    x = torch.randn(2, 16).bfloat16()
    check(layer.bfloat16(), x, target="xnnpack", fallbacks=["cast"], tolerance=1e-3)


def test_methods_still_share_their_weights():
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64))
    inputs = {name: (torch.arange(size),) for name, size in (("a", 1), ("b", 2), ("c", 3))}
    wide = ld.compile(dict.fromkeys(inputs, model), inputs, "xnnpack")
    program = ld.compile(dict.fromkeys(inputs, model.bfloat16()), inputs, "xnnpack")
    assert program.report.file_bytes < wide.report.file_bytes
    assert program.verify().ok


def test_separate_weights_leave_the_program_file(tmp_path):
    model, x = nn.Linear(128, 128).half(), torch.randn(1, 128).half()
    ld.compile(model, (x,), "xnnpack", options={"separate_weights": True}).save(tmp_path / "m.pte")
    assert (tmp_path / "m.pte").stat().st_size < 128 * 128


def test_state_and_written_inputs():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)
            self.register_buffer("total", torch.ones(1, 8))

        def forward(self, x):
            self.total += self.layer(x)
            x *= 2
            return self.total.tanh()

    first, *others = ((torch.randn(1, 8).half(),) for _ in range(3))
    model = Accumulator().half().requires_grad_(False)
    program = check(model, *first, target="xnnpack", then=others, fallbacks=None, tolerance=2e-3)
    assert program.verify().ok


def test_a_float32_result_is_verified_at_the_precision_of_the_checkpoint():
    layer = nn.Linear(16, 16).bfloat16()
    model = as_module(lambda x: layer(x).tanh().float())
    assert ld.compile(model, (torch.randn(2, 16).bfloat16(),), "xnnpack").verify().ok
