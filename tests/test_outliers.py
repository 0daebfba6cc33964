"""Models with outlier channels, and embedding tables, under the default static schemes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from benchmarks import encoders
from lowerdeck.verification import relative_error

OUTLIERS = [3, 17]
TARGETS = ["xnnpack", "tosa", "hifi4", "ethos-u55-128", "litert", "tflite-micro"]


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def with_outliers(writer, *readers, factor=100):
    """Magnify two channels of a module's result, and shrink the weights that read them."""
    for parameter in writer.parameters():
        parameter[OUTLIERS] *= factor
    for reader in readers:
        is_depthwise = getattr(reader, "groups", 1) > 1
        reader.weight[OUTLIERS if is_depthwise else (slice(None), OUTLIERS)] /= factor


def compile_int8(model, shape, target, **options):
    """Return a program that is calibrated from a generator, and its error on new inputs.

    The compile does not check its result, so that no other mend can hide a missed outlier.
    """
    batches = ((torch.randn(shape),) for _ in range(16))
    quantize = ld.Quantize("int8", batches, check=False, **options)
    program = ld.compile(model.eval(), (torch.randn(shape),), target, quantize=quantize)
    tests = torch.randn(4, *shape)
    actual, expected = (torch.cat(list(map(each, tests))) for each in (program.run, model))
    return program, relative_error(actual, expected)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


@pytest.mark.parametrize("target", TARGETS)
def test_outlier_channels_after_a_norm_move_into_the_weights(target):
    block = Block(32)
    with_outliers(block.first, block.qkv, factor=60)
    with_outliers(block.second, block.mlp[0], factor=60)
    model = nn.Sequential(block, nn.LayerNorm(32), nn.Linear(32, 8))
    before = copy.deepcopy(model.state_dict())
    program, error = compile_int8(model, (1, 12, 32), target)
    assert error < 0.04
    assert program.report.quantization.outliers == {"rescaled": ["0.qkv", "0.mlp.0"]}
    assert "moved into the weights of 0.qkv, 0.mlp.0." in str(program.report)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("between", [nn.ReLU(), nn.LeakyReLU(0.1), nn.MaxPool2d(2)], ids=str)
def test_outlier_channels_between_convolutions(between, groups):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), between, nn.Conv2d(32, 32, 3, groups=groups))
    with_outliers(model[0], model[2])
    program, error = compile_int8(model, (1, 3, 12, 12), "xnnpack")
    assert error < 0.03
    assert program.report.quantization.outliers == {"rescaled": ["2"]}


def test_outlier_channels_of_a_residual_stream():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Conv1d(4, 32, 3), nn.Conv1d(32, 8, 1)
            self.inner, self.outer = nn.Conv1d(32, 16, 3, padding=1), nn.Conv1d(16, 32, 1)

        def forward(self, x):
            x = self.stem(x).relu()
            return self.head((x + self.outer(self.inner(x).relu())).relu())

    model = Model()
    with_outliers(model.stem, model.inner)
    with_outliers(model.outer, model.head)
    program, error = compile_int8(model, (1, 4, 40), "tosa")
    assert error < 0.03
    assert program.report.quantization.outliers == {"rescaled": ["inner", "head"]}


def test_outlier_channels_of_a_gated_product():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

        def forward(self, x):
            return self.down(F.silu(self.gate(x)) * self.up(x))

    model = Model()
    with_outliers(model.up, model.down)
    program, error = compile_int8(model, (24, 16), "xnnpack")
    assert error < 0.08
    assert program.report.quantization.outliers == {"rescaled": ["down"]}


def with_one_loud_row():
    """Return a model whose first row is far louder than the others, which it alone returns."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 16)
            self.register_buffer("gains", torch.tensor([60.0] + [1.0] * 23)[:, None])

        def forward(self, x):
            y = self.second(self.first(x * self.gains).relu())
            return F.layer_norm(y, [16])

    return Model()


@pytest.mark.parametrize(
    ("target", "scheme"), [("xnnpack", "dynamic-int8"), ("tosa", "int16x8"), ("hifi4", "int16x8")]
)
def test_outliers_that_cannot_be_moved_get_a_finer_scheme(target, scheme):
    program, error = compile_int8(with_one_loud_row(), (24, 16), target)
    assert error < 0.05
    assert program.report.quantization.outliers == {scheme: ["first", "second"]}
    assert f"{scheme} was chosen for first, second." in str(program.report)


def test_one_glitch_in_calibration_moves_no_scale_into_the_weights():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)).eval()
    *batches, inputs = [(x,) for x in torch.randn(13, 8, 8)]
    batches[-1][0][0, 0] = 3000
    program = ld.compile(model, inputs, "xnnpack", quantize=ld.Quantize("int8", batches))
    assert "rescaled" not in program.report.quantization.outliers
    assert relative_error(program.run(*inputs), model(*inputs)) < 0.03


def test_a_layer_that_the_user_names_keeps_its_scheme():
    program, _ = compile_int8(with_one_loud_row(), (24, 16), "xnnpack", precision={"*": "int8"})
    assert program.report.quantization.operators["int8"]["linear"] == 2


def test_a_value_that_is_also_returned_keeps_its_scale():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = nn.LayerNorm(32), nn.Linear(32, 8)

        def forward(self, x):
            x = self.norm(x)
            return torch.cat([x, self.layer(x)], 1)

    model = Model()
    with_outliers(model.norm, model.layer, factor=30)
    program, error = compile_int8(model, (24, 32), "xnnpack")
    assert error < 0.01
    assert "rescaled" not in program.report.quantization.outliers


def test_a_model_without_outliers_is_left_alone():
    program, _ = compile_int8(Block(32), (1, 12, 32), "xnnpack")
    assert not program.report.quantization.outliers


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("target", "scheme", "io"),
    [
        ("xnnpack", "int8", None),
        ("hifi4", "int8", None),
        ("hifi4", "int8", "int8"),
        ("hifi4", "uint8", None),
        ("hifi4", "uint8", "uint8"),
        ("tosa", "int8", None),
        ("tosa", "int16x8", None),
    ],
)
def test_an_embedding_table_takes_a_byte_a_weight(target, scheme, io, is_tied):
    table, head = nn.Embedding(500, 128, padding_idx=0), nn.Linear(128, 500 if is_tied else 4)
    if is_tied:
        head.weight = table.weight
    model = nn.Sequential(table, nn.Tanh(), head).eval()
    *batches, tokens = [(torch.randint(500, (1, 8)),) for _ in range(9)]
    quantize = ld.Quantize(scheme, batches, io=io, check=False)
    program = ld.compile(model, tokens, target, quantize=quantize)
    assert relative_error(program.run(*tokens), model(*tokens)) < 0.05
    assert program.report.memory.constant_bytes < 1.2 * table.weight.numel()


def test_pretrained_minilm_keeps_its_embeddings_in_int8():
    encoder = encoders.sentence_encoder(calibration=8, tests=16)
    program = encoder.compile()
    error = encoders.median_error(encoder.embed(program.run), encoder.embed(encoder.model))
    assert error <= encoders.ERROR_TARGET
    assert encoder.bytes_a_weight(program) <= encoders.BYTES_A_WEIGHT_TARGET
