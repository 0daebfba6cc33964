"""Which operators are quantized with float I/O and with integer I/O, and on which kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

import lowerdeck as ld
from lowerdeck import testing

IO = {"int8": "int8", "uint8": "uint8", "int16x8": "int16"}


def all_integer(scheme, inputs, **options):
    return ld.Quantize(scheme, [inputs], io=IO[scheme], **options)


def mixture(a, b):
    return (
        *(
            a + b,
            a - b,
            a * b,
            a + 3,
            2 - a,
            a * -0.5,
            a * torch.arange(24.0),
            (a + b).clamp(0.5, 2),
        ),
        *(a @ b.mT, a.mT @ a, a.softmax(-1), a.amax((0, 2)), a.sum(1), a.amin(1), a.cumsum(1)),
        *(F.gelu(a), F.silu(a), a.tanh(), a / (b.abs() + 1), F.layer_norm(a, (24,))),
        *(a.log_softmax(-1), F.pad(a, (1, 2), value=1.0), torch.cat([a, 2 * a], 1), a[:, 1::2]),
    )


@pytest.mark.parametrize("scheme", IO)
def test_integer_io_leaves_no_float_kernel(cc, kernels_of, self_test, scheme):
    inputs = randn(2, 5, 24), randn(2, 1, 24)
    program = testing.check(mixture, *inputs, target="hifi4", quantize=all_integer(scheme, inputs))
    assert not any("f32" in name for name in program.report.kernel_calls)
    kernels, type = kernels_of(program), "asym16s" if scheme == "int16x8" else "asym8s"
    assert f"elm_add_broadcast_4D_{type}x{type}_{type}" in kernels["add"]
    assert f"elm_sub_broadcast_4D_{type}x{type}_{type}" in kernels["sub"]
    assert any(name.startswith("elm_mul_broadcast_4D") for name in kernels["mul"])
    assert any("matmul" in name for name in kernels["matmul"])
    assert ("vec_softmax_asym8s_16" in kernels["softmax"]) == (scheme != "int16x8")
    # The self-test compares the C with the interpreter, bit for bit.
    assert self_test(program, sanitized=True) == 0


def test_a_clamp_narrower_than_the_quantized_range_is_fused(check):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Hardtanh(0.25, 1.0), nn.Linear(18, 5))
    model.append(nn.Hardtanh(0.125, 0.5))
    inputs = (randn(1, 2, 20),)
    kernels = set().union(*check(model, *inputs, quantize=all_integer("int8", inputs)).values())
    assert {name.partition("_")[0] for name in kernels} == {"conv2d", "matmul", "transpose"}


def test_a_sum_on_the_inputs_own_scale_avoids_nnlibs_shortcut(check):
    x = torch.zeros(16, 4)
    x[:, 0] = torch.linspace(-1, 2, 16)
    kernels = check(lambda x: x.sum(1), x, quantize=all_integer("int8", (x,), ranges="minmax"))
    assert kernels == {"sum": {"reduce_mean_4D_asym8s_asym8s"}}


def test_a_difference_far_smaller_than_its_terms(check):
    a = 1000 * rand(50)
    inputs = a, a + 1e-3 * rand(50)
    quantize = all_integer("int16x8", inputs)
    kernels = check(lambda a, b: (a - b) + a, *inputs, quantize=quantize)
    assert "ld_sub_i32" in kernels["sub"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        x = x + self.down(F.gelu(self.up(self.norm(x))))
        return (x @ x.mT).softmax(-1)


def test_float_io_keeps_norms_and_softmax_on_the_fpu(check):
    kernels = check(Block(), randn(2, 8, 16) / 3, quantize="int8")
    assert kernels["layer_norm"] == {"ld_layer_norm_f32"}
    assert kernels["gelu"] == {"ld_table_i8"}
    assert "matmul_asym8sxasym8s_asym8s" in kernels["matmul"]
    assert "vec_softmax_f32_f32" in kernels["softmax"]


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_precision_by_layer(check, scheme):
    inputs = (randn(2, 8, 16) / 3,)
    quantize = ld.Quantize(scheme, [inputs], precision={"up": "int16x8", "down": "float"})
    kernels = check(Block(), *inputs, quantize=quantize)["linear"]
    assert {"conv2d_pointwise_v2_per_chan_sym8sxsym16s", "matmul_f32xf32_f32"} <= kernels


def test_each_rounding_has_its_own_expected_output(self_test):
    model, inputs = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 99)).eval(), (randn(99, 4),)
    for rounding, other in (("double", 1), ("single", 0)):
        options = {"quantize": all_integer("int8", inputs), "options": {"rounding": rounding}}
        program = ld.compile(model, inputs, "hifi4", **options)
        assert self_test(program) == 0
        assert self_test(program, f"-DSINGLE_ROUNDING={other}") == 1
