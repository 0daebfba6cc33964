"""Our files avoid each known pitfall of the XNNPACK delegate and its runtime."""

import pytest
import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.pte import read_program
from lowerdeck.testing import as_module, assert_close


def test_an_input_is_also_an_output(check):
    check(lambda x: (x, x + 1, x.clone()), randn(4))


def test_one_value_is_two_outputs(check):
    check(lambda x: [x.tanh()] * 2, randn(4))


def test_a_constant_is_an_output(check):
    constant = randn(3)
    check(lambda x: (x + 1, constant, torch.ones(2)), randn(4))


def test_an_output_is_also_consumed(check):
    check(lambda x: (y := x.exp(), y.relu(), y + y), randn(4))


def test_rank_zero_unused_inputs_and_dead_nodes(check):
    check(lambda x, unused: (unused.exp(), x.sigmoid() * 2)[1], randn(()), randn(3))


def test_empty_tensors(check):
    check(
        lambda x, empty: (torch.cat([x, empty, x[2:2]]) + 1, empty * 2, x[3:1]), randn(4), randn(0)
    )


def test_rank_seven_is_lowered_to_fewer_axes(check):
    shape = (2, 2, 2, 3, 2, 2, 2)
    check(lambda x, y: (x * y).permute(0, 1, 4, 5, 2, 3, 6), randn(shape), randn(2, 2))


def test_rank_seven_that_cannot_be_merged_is_reported(check):
    program = check(
        lambda x: x.permute(6, 5, 4, 3, 2, 1, 0), randn([2] * 7), fallbacks=["transpose"]
    )
    assert "at most 6 axes, but one has 7" in program.report.fallbacks[0].reasons[0]


def test_more_than_4096_arguments_split_the_delegate(check):
    program = check(lambda x: x.tanh().unbind(), randn(4200, 2))
    assert program.report.delegate_calls > 1


def test_pools_of_one_element_and_strides_above_the_window(check):
    def model(x):
        return (
            F.max_pool2d(x, 1),
            F.avg_pool2d(x, 1, 2),
            F.max_pool2d(x, 2, 3),
            F.avg_pool2d(x, 2, 3),
        )

    check(model, randn(1, 2, 7, 8))


@pytest.mark.parametrize("count_padding", [True, False])
def test_average_pool_counts_padding_as_asked(check, count_padding):
    check(nn.AvgPool2d(3, 1, 1, count_include_pad=count_padding), torch.ones(1, 2, 4, 4))


def test_float_to_int32_truncates(check):
    x = torch.tensor([0.5, 1.5, 2.7, -1.5, -2.7])
    program = check(lambda x: x.int(), x, fallbacks=["cast"])
    assert "rounds where PyTorch truncates" in program.report.fallbacks[0].reasons[0]


@pytest.mark.parametrize("function", [torch.rsqrt, torch.sqrt, torch.exp, torch.log])
def test_special_values(check, function):
    check(function, torch.tensor([0.0, torch.inf, 4.0, 1e-30, 1e37, -1.0, torch.nan] * 5))


def test_softmax_of_only_minus_infinity_is_nan_as_in_pytorch(check):
    check(lambda x: x.softmax(-1), torch.tensor([[-torch.inf] * 3, [0.0, -torch.inf, 1.0]]))


def test_transposed_left_operand(check):
    check(lambda a, b: a.mT @ b, randn(2, 4, 3), randn(2, 4, 5))


def test_two_dynamic_sizes_in_one_reshape(check):
    shapes = ({0: Dim("rows", max=6), 1: Dim("columns", max=7)},)

    def model(x):
        return x.tanh().unflatten(2, (2, 3)).softmax(-1)

    check(model, randn(3, 4, 6), dynamic_shapes=shapes, then=[(randn(6, 2, 6),)])


def test_slice_from_an_offset_to_a_dynamic_end_is_not_empty(check):
    shapes = ({0: Dim("rows", min=4, max=9)},)
    check(
        lambda x: x[1:] + 1,
        randn(5, 3),
        dynamic_shapes=shapes,
        then=[(randn(9, 3),)],
        fallbacks=["slice"],
    )


class WeightsUsedPackedAndUnpacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(300, 300)

    def forward(self, x):
        return self.layer(x).tanh() + self.layer.weight + self.layer.bias


@pytest.mark.parametrize("source", ["file", "buffer"])
def test_unpacked_constants_load_from_a_file_and_from_a_buffer(source, tmp_path):
    model, x, path = WeightsUsedPackedAndUnpacked(), randn(300, 300), tmp_path / "model.pte"
    ld.compile(model, (x,), target="xnnpack").save(path)
    if source == "file":
        loaded = portable_lib._load_for_executorch(str(path))
    else:
        loaded = portable_lib._load_for_executorch_from_buffer(contents := path.read_bytes())
        assert contents
    assert_close(loaded.forward([x])[0], model(x).detach())
    assert path.stat().st_size < 1.1 * model.layer.weight.nbytes


def test_constants_and_arena_leave_room_for_reads_past_the_end(tmp_path):
    addend, x = randn(5), randn(5)
    program = ld.compile(as_module(lambda x: x + addend), (x,), target="xnnpack")
    program.save(tmp_path / "model.pte")
    file = read_program(tmp_path / "model.pte")
    (method,) = file["methods"]
    assert file["segments"][file["constants"]["segment"]]["size"] >= addend.nbytes + 16
    tensors = [value["value"][1] for value in method["values"]]
    last = max(tensor["allocation"]["offset_low"] for tensor in tensors if tensor["allocation"])
    assert method["arena_sizes"][1] >= last + x.nbytes + 16


def test_equal_bytes_packed_differently_get_different_cache_keys(tmp_path):
    weight = randn(24)

    def model(x, y):
        return F.linear(x, weight.view(4, 6)), F.linear(y, weight.view(6, 4))

    ld.compile(as_module(model), (randn(6), randn(4)), target="xnnpack").save(
        tmp_path / "model.pte"
    )
    segments = [entry["segment"] for entry in read_program(tmp_path / "model.pte")["named_data"]]
    assert len(segments) == len(set(segments)) + 1


def test_inputs_of_any_strides(check):
    strided = [
        randn(5, 4, 3, 2).permute(3, 2, 1, 0),
        randn(2, 3, 4, 10)[..., ::2],
        randn(5).expand(2, 3, 4, 5),
    ]
    program = check(torch.tanh, randn(2, 3, 4, 5))
    for x in [*strided, randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]:
        assert_close(program.run(x), x.tanh())


def test_an_input_beyond_the_bound_is_a_clean_error(check):
    program = check(torch.tanh, randn(3, 2), dynamic_shapes=({0: Dim("rows", max=8)},))
    with pytest.raises(ld.LowerdeckError, match=r"float32\[0\.\.8, 2\], but got float32\[9, 2\]"):
        program.run(randn(9, 2))
