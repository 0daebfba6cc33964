"""Sentence encoders, and classifiers of texts and images."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoTokenizer

from lowerdeck import LowerdeckError, UnsupportedError
from lowerdeck.verification import relative_error
from lowerdeck_pretrained import compile_pretrained, samples
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.pooling import Pooling
from models.checkpoints import PROSE, VOCABULARY, tokenizer


def add_modules(folder, **configs):
    """List these modules in the folder, as sentence-transformers saves them."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in configs.items():
        modules.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir(exist_ok=True)
        (folder / kind / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))


def padded(tokens, length):
    return F.pad(tokens, (0, length - tokens.numel())), (
        torch.arange(length) < tokens.numel()
    ).long()[None]


@pytest.mark.parametrize(("class_name", "limit"), [("BertModel", 64), ("RobertaForMaskedLM", 63)])
def test_a_text_of_any_length_gives_the_mean_of_its_tokens(saved, folder, class_name, limit):
    model = saved(class_name).base_model
    program = compile_pretrained(folder, "xnnpack").program
    for count, length in ((1, 1), (2, 2), (5, 30), (limit, limit)):
        tokens = torch.randint(1, VOCABULARY, (1, count))
        expected = model(tokens).last_hidden_state.mean(1)
        assert relative_error(program.run(*padded(tokens, length)), expected) < 1e-4
    with pytest.raises(LowerdeckError, match=f"positions for {limit} tokens"):
        compile_pretrained(folder, "xnnpack", context=limit + 1)


def test_the_models_own_modules_make_the_embedding(saved, folder):
    model, weight, bias = saved("BertModel"), torch.randn(8, 6 * 32) / 16, torch.randn(8)
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"]
    add_modules(
        folder,
        Pooling={f"pooling_mode_{x}": True for x in (*flags, "weightedmean_tokens", "lasttoken")},
        Dense={"in_features": 192, "out_features": 8, "activation_function": "torch.nn.Tanh"},
        Normalize={},
    )
    weights = {"linear.weight": weight, "linear.bias": bias}
    safetensors.torch.save_file(weights, folder / "Dense" / "model.safetensors")
    tokens = torch.tensor([[7, 80, 300, 41]])
    x = model(tokens).last_hidden_state[0]
    parts = [x[0], x.amax(0), x.mean(0), x.sum(0) / 2, torch.arange(1.0, 5) @ x / 10, x[3]]
    expected = F.normalize(F.linear(torch.cat(parts)[None], weight, bias).tanh())
    program = compile_pretrained(folder, "xnnpack").program
    assert relative_error(program.run(*padded(tokens, 9)), expected) < 1e-4


def test_a_decoder_with_pooling_is_a_sentence_encoder(saved, folder):
    model, tokens = saved("Qwen3ForCausalLM").base_model, torch.tensor([[7, 80, 300]])
    add_modules(folder, Pooling={"pooling_mode": "lasttoken"})
    program = compile_pretrained(folder, "xnnpack").program
    expected = model(tokens).last_hidden_state[:, -1]
    assert relative_error(program.run(*padded(tokens, 5)), expected) < 1e-4


def test_an_unknown_module_is_refused(saved, folder):
    saved("BertModel")
    add_modules(folder, LSTM={})
    with pytest.raises(UnsupportedError, match=r"the module sentence_transformers\.models\.LSTM"):
        Pooling(Checkpoint(folder))


def test_a_classifier_of_pairs_takes_their_token_types(saved, folder):
    model = saved("BertForSequenceClassification")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    AutoTokenizer.from_pretrained(folder, model_input_names=names).save_pretrained(folder)
    tokens, mask = padded(torch.tensor([[7, 80, 300, 41]]), 6)
    types = torch.tensor([[0, 0, 1, 1, 0, 0]])
    logits = compile_pretrained(folder, "xnnpack").program.run(tokens, mask, types)
    assert relative_error(logits, model(tokens, mask, types).logits) < 1e-4


def test_a_target_with_static_shapes_takes_padded_text(saved, folder, tmp_path):
    model, tokens = (
        saved("BertModel", initializer_range=0.05),
        tokenizer()(PROSE[:20], return_tensors="pt").input_ids,
    )
    (tmp_path / "lines.txt").write_text(PROSE[:1500].replace(". ", ".\n"))
    compiled = compile_pretrained(
        folder, "tosa", context=24, quantize="int8", calibration=tmp_path / "lines.txt"
    )
    assert "padded to 24 tokens" in str(compiled)
    assert "nearest neighbour" in str(compiled)
    embedding = compiled.program.run(*padded(tokens, 24))
    assert F.cosine_similarity(embedding, model(tokens).last_hidden_state.mean(1)) > 0.99


@pytest.mark.parametrize("family", ["ResNet", "ViT"])
def test_an_image_classifier(saved, folder, output, family):
    model, pixels = saved(f"{family}ForImageClassification"), torch.randn(1, 3, 32, 32)
    compiled = compile_pretrained(folder, "xnnpack")
    assert relative_error(compiled.program.run(pixels), model(pixels).logits) < 1e-4
    _, preprocessor, description = compiled.save(output)
    assert preprocessor.name == "preprocessor_config.json"
    assert json.loads(description.read_text())["labels"] == list(model.config.id2label.values())


@pytest.mark.parametrize("target", ["xnnpack", "ethos-u55-128", "hifi4", "litert"])
def test_images_are_calibrated_on_pictures_and_arrays(saved, pretrained, tmp_path, target):
    saved("ResNetForImageClassification")
    (photos := tmp_path / "photos" / "cats").mkdir(parents=True)
    for image, name in zip(samples.made_images(), ["a.jpg", "b.PNG", "c.gif"], strict=False):
        image.save(photos / name)
    (photos / "labels.csv").write_text("a,cat")
    np.save(photos / "more.npy", np.zeros((2, 3, 32, 32), np.float32))
    text = pretrained("--quantize", "int8", "--calibration", photos.parent, target=target)
    assert "Matches transformers on 5 samples: top-1 agreement" in text


@pytest.mark.long
@pytest.mark.parametrize(("scheme", "least_cosine"), [(None, 0.99999), ("dynamic-int8", 0.99)])
def test_minilm_as_its_model_card_uses_it(scheme, least_cosine):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    program = compile_pretrained(name, "xnnpack", quantize=scheme).program
    model, own_tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for text in ("Hi", "A man is eating a piece of bread.", PROSE):
        inputs = own_tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        expected = F.normalize(model(**inputs).last_hidden_state.mean(1))
        embedding = program.run(inputs.input_ids, inputs.attention_mask)
        assert embedding.norm() == pytest.approx(1, abs=1e-4)
        assert (embedding * expected).sum() > least_cosine


@pytest.mark.long
def test_resnet_in_float_and_on_photographs_in_int8(pretrained):
    assert "Matches transformers" in pretrained(model="microsoft/resnet-50")
    photos = [x for path in load_sample_images().filenames for x in ("--calibration", path)]
    text = pretrained("--quantize", "int8", *photos, model="microsoft/resnet-50")
    # The two best classes of one of these photographs are nearly tied.
    assert "under half as likely as the best in 0%" in text
