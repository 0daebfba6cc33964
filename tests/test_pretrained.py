"""Pretrained models, unedited, as `transformers` loads them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.testing import assert_close

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"


def load(model_class, name):
    return model_class.from_pretrained(name).requires_grad_(False)


def tokenizer_of(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return lambda text, **options: dict(tokenizer(text, return_tensors="pt", **options))


def any_length(tokens):
    length = Dim("length", min=2, max=128)
    return {name: {1: length} for name in tokens}


@pytest.fixture(scope="module")
def minilm():
    """Return MiniLM, its tokenizer, and its export with a dynamic length."""
    model, tokenize = load(transformers.AutoModel, MINILM), tokenizer_of(MINILM)
    example = tokenize("An example of middling length.")
    exported = torch.export.export(model, (), example, dynamic_shapes=any_length(example))
    return model, tokenize, exported


def test_minilm_embeds_sentences_of_any_length(minilm):
    model, tokenize, exported = minilm
    program = ld.compile(exported, target="xnnpack")
    for tokens in (
        tokenize("The cat sat on the mat."),
        tokenize(""),
        tokenize("It was a dark and stormy night. " * 30, truncation=True, max_length=128),
        tokenize("Most of this one is padding.", padding="max_length", max_length=40),
    ):
        assert_close(program.run(**tokens).to_tuple(), model(**tokens).to_tuple())
    with pytest.raises(ld.LowerdeckError, match="dynamic_shapes"):
        program.run(**tokenize("Too long.", padding="max_length", max_length=129))


def test_minilm_pt2_compiles_in_a_fresh_process(minilm, tmp_path, load_in_runtime):
    """The file names an output class of `transformers`, which that process has not imported."""
    model, tokenize, exported = minilm
    torch.export.save(exported, tmp_path / "minilm.pt2")
    command = [
        Path(sys.executable).with_name("lowerdeck"),
        "compile",
        "minilm.pt2",
        "-t",
        "xnnpack",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    tokens = tokenize("A sentence that the exporter never saw, and a longer one at that.")
    forward = load_in_runtime(tmp_path / "minilm.pte")
    assert_close(forward(*tokens.values()), model(**tokens).to_tuple())


def test_minilm_from_the_command_line_is_right_on_a_phone(minilm, cli, on_phone):
    model, tokenize, exported = minilm
    torch.export.save(exported, "model.pt2")
    cli("compile", "model.pt2", "--target", "xnnpack", "-o", "model.pte", "--verify")
    with on_phone.open(Path("model.pte").resolve(), "mapping") as module:
        for tokens in (tokenize("Bread needs time to rise."), tokenize("Snow.")):
            assert_close(module.run("forward", *tokens.values()), model(**tokens).to_tuple())


def test_resnet_50_is_one_delegate():
    model = load(transformers.AutoModelForImageClassification, "microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    program = ld.compile(model, (torch.zeros_like(image),), target="xnnpack", strict=True)
    assert (program.report.delegate_calls, program.report.kernel_calls) == (1, {})
    assert_close(program.run(image).logits, model(image).logits)


@pytest.fixture(scope="module")
def distilgpt2():
    return load(transformers.AutoModelForCausalLM, DISTILGPT2), tokenizer_of(DISTILGPT2)


def test_distilgpt2_continues_a_text(distilgpt2):
    model, tokenize = distilgpt2
    ids = tokenize("The capital of France is")["input_ids"]
    program = ld.compile(
        model,
        kwargs={"input_ids": ids, "use_cache": False},
        target="xnnpack",
        dynamic_shapes=any_length(["input_ids"]) | {"use_cache": None},
    )
    for _ in range(4):
        logits = program.run(input_ids=ids, use_cache=False).logits
        assert_close(logits, model(ids, use_cache=False).logits)
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)


def test_distilgpt2_with_its_cache_says_what_to_do(distilgpt2):
    model, tokenize = distilgpt2
    with pytest.raises(ld.LowerdeckError, match="use_cache=False"):
        ld.compile(model, (tokenize("Hello there")["input_ids"],), target="xnnpack")


def test_whisper_encoder_is_one_delegate():
    name = "openai/whisper-tiny"
    encoder = load(transformers.AutoModel, name).encoder
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    seconds = np.arange(5 * extract.sampling_rate) / extract.sampling_rate
    rising_tone = np.sin(2 * np.pi * 220 * seconds * (1 + seconds))
    features = extract(rising_tone, sampling_rate=extract.sampling_rate, return_tensors="pt")
    mel = features.input_features
    program = ld.compile(encoder, (torch.zeros_like(mel),), target="xnnpack", strict=True)
    assert (program.report.delegate_calls, program.report.kernel_calls) == (1, {})
    assert_close(program.run(mel).last_hidden_state, encoder(mel).last_hidden_state)
