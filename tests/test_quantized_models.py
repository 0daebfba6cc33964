"""Whole models, quantized for XNNPACK: the known hard cases, the zoo, and real accuracy."""

import pytest
import torch
import torch.nn.functional as F

import lowerdeck as ld
from examples import digits
from lowerdeck.testing import assert_close, check
from models import zoo
from models.cases import CASES


@pytest.mark.parametrize(
    ("name", "layers", "fallbacks"),
    [
        ("dynamic_int8_conv_after_cat", {"conv": 1}, []),
        ("same_padding_even_kernel", {"conv": 1}, []),
        ("int8_slices_added", {"conv": 1}, []),
        ("branch_on_loudness", {"linear": 2}, ["gt"]),
    ],
)
def test_quantized_xnnpack_case(name, layers, fallbacks, tmp_path, load_in_runtime):
    case = CASES[name]()
    quantize = ld.Quantize(case.scheme, [case.make_inputs() for _ in range(16)])
    program = ld.compile(case.model, case.make_inputs(), "xnnpack", quantize=quantize)
    assert [each.op for each in program.report.fallbacks] == fallbacks
    assert layers.items() <= program.report.quantization.operators[case.scheme].items()
    path, inputs = tmp_path / "case.pte", case.make_inputs()
    program.save(path)
    for forward in (program.run, load_in_runtime(path, "file"), load_in_runtime(path, "buffer")):
        assert_close(forward(*inputs), case.model(*inputs), tolerance=0.03)


@pytest.mark.parametrize(
    ("name", "scheme", "most_error"),
    [
        ("ds_cnn", "int8", 0.03),
        ("resnet8", "int8", 0.03),
        ("mobilenet_v3_small", "int8", 0.08),
        ("baby_llama", "int8", 0.04),
        ("baby_llama", "dynamic-int8", 0.02),
        ("baby_llama", "dynamic-int4", 0.2),
        ("rnnt", "fp16", 0.001),
    ],
)
def test_zoo_model(name, scheme, most_error):
    model, make_inputs = zoo.load(name)
    quantize = ld.Quantize(scheme, [make_inputs() for _ in range(8)])
    program = ld.compile(model, make_inputs(), "xnnpack", quantize=quantize)
    assert program.report.quantization.arithmetic_share > 0.85
    assert all(output.error < most_error for output in program.verify().outputs)


def test_digits_lose_at_most_half_a_point_in_int8():
    training, test = digits.load_data()
    model = digits.train(training)
    program = digits.compile_int8(model, training, "xnnpack")
    assert program.report.quantization.arithmetic_share == 1
    exact, quantized = (
        100 * digits.count_right(digits.scores_of(classify, test), test) / len(test.labels)
        for classify in (model, program.run)
    )
    assert exact > 97
    assert quantized >= exact - 0.5


SENTENCES = [
    "The ferry to the island does not run when the wind is strong.",
    "Add the flour a little at a time, and stir until the batter is smooth.",
    "Interest rates rose for the third quarter in a row.",
    "Where can I charge my bicycle?",
    "She fixed the bug by sorting the list before searching it.",
    "Thanks!",
]


class SentenceEmbedder(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens, mask):
        states = self.encoder(tokens, mask)[0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def test_pretrained_minilm_keeps_its_embeddings_in_dynamic_int8():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    model = SentenceEmbedder(encoder).eval().requires_grad_(False)
    encoded = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    inputs = encoded["input_ids"], encoded["attention_mask"]
    program = ld.compile(model, inputs, "xnnpack", quantize=ld.Quantize("dynamic-int8"))
    assert program.report.quantization.operators["dynamic-int8"]["linear"] == 36
    cosines = F.cosine_similarity(program.run(*inputs), model(*inputs))
    print(f"Least cosine: {cosines.min():.4f}")
    assert cosines.min() >= 0.99


def test_a_pooled_result_that_hardly_varies_gets_a_tight_range():
    """Its few numbers lie far apart, but are no samples of a long tail."""
    torch.manual_seed(0)
    offsets = torch.tensor([[-1.0, 0.5, 2.0]])

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.mean(2) + offsets

    *batches, inputs = [(torch.randn(1, 3, 4096),) for _ in range(9)]
    program = ld.compile(Model(), inputs, "tosa", quantize=ld.Quantize("int8", batches))
    assert program.report.to_dict()["outputs"][0]["scale"] < 1.1 * 3 / 255
    assert_close(program.run(*inputs), Model()(*inputs), tolerance=0.01)


@pytest.mark.parametrize("target", ["xnnpack", "litert"])
@pytest.mark.parametrize(
    "reduce",
    [lambda x: x.mean((2, 3)), lambda x: x.sum((2, 3)), lambda x: F.avg_pool2d(x, (6, 5))],
    ids=["mean", "sum", "pool"],
)
def test_a_quantized_reduction_takes_a_batch_larger_than_its_first(reduce, target):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = torch.nn.Conv2d(3, 32, 1), torch.nn.Linear(32, 10)

        def forward(self, x):
            return self.head(reduce(self.stem(x)).flatten(1))

    first, *others = [(torch.randn(batch, 3, 6, 5),) for batch in (2, 1, 4, 40, 3)]
    shapes = [{0: torch.export.Dim("batch", max=40)}]
    options = {"dynamic_shapes": shapes, "quantize": "int8", "fallbacks": None}
    check(Model().eval(), *first, then=others, target=target, **options)
