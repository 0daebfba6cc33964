"""What the command cannot take gets a clear error, and leaves nothing behind."""

import json

import pytest
import torch

from lowerdeck_pretrained import comparison
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.tasks import ImageClassifier, LanguageModel, find_task


@pytest.fixture
def refused(pretrained, output):
    """Return a function that runs the command, which must fail, and returns its text."""

    def run(*options, **settings):
        text = pretrained(*options, status=1, **settings)
        assert not any(output.parent.iterdir())
        return text

    return run


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_name_that_is_no_model(refused, tmp_path):
    assert "Give a name on the Hugging Face hub" in refused(model=tmp_path / "missing")
    assert "Give a name on the Hugging Face hub" in refused(model="not a name")
    assert "no config.json" in refused(model=tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert "is a file" in refused(model=tmp_path / "model.safetensors")


def test_a_task_that_is_not_supported(saved, refused):
    saved("BertForQuestionAnswering")
    assert "is a BertForQuestionAnswering, whose task" in refused()


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"]])
def test_an_unknown_class_is_judged_by_the_type_of_model(saved, folder, architectures):
    saved("LlamaForCausalLM")
    edit_config(folder, architectures=architectures)
    assert find_task(Checkpoint(folder)) is LanguageModel


def test_a_model_whose_state_is_no_attention_cache(saved, refused):
    saved("MambaForCausalLM")
    assert "keeps other state between tokens" in refused()


@pytest.mark.parametrize(
    ("class_name", "files", "part"),
    [
        ("GPT2LMHeadModel", "tokenizer*", "tokenizer"),
        ("LlamaForCausalLM", "tokenizer*", "tokenizer"),
        ("BertModel", "tokenizer*", "tokenizer"),
        ("ResNetForImageClassification", "preprocessor*", "preprocessor"),
        ("BertModel", "*.safetensors", "weights"),
    ],
)
def test_a_missing_part(saved, folder, refused, class_name, files, part):
    saved(class_name)
    for path in folder.glob(files):
        path.unlink()
    assert f"Cannot load the {part} of {folder}" in refused()


def test_a_model_that_does_not_take_its_preprocessors_results(saved, refused):
    saved("WhisperForConditionalGeneration", num_mel_bins=8)
    assert "does not run as other models of its task do" in refused()


def test_weights_that_would_be_random(saved, folder, refused):
    saved("BertModel")
    edit_config(folder, architectures=["BertForSequenceClassification"])
    assert "lacks 2 of the weights" in refused()


def test_code_that_comes_with_a_model_is_not_run(saved, folder, refused):
    saved("LlamaForCausalLM")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    assert "needs code from its own repository" in refused()
    assert not (folder / "ran").exists()


def test_a_model_that_is_quantized_for_another_runtime(saved, folder, refused):
    saved("LlamaForCausalLM")
    edit_config(folder, quantization_config={"quant_method": "awq"})
    assert "Give the float model" in refused()


def test_options_that_do_not_fit(saved, folder, refused):
    saved("ResNetForImageClassification")
    assert "There is no target" in refused(target="xnpack")
    assert "has no scheme 'int3'" in refused("--quantize", "int3")
    assert "needs typical inputs" in refused("--quantize", "int8")
    assert "Give --quantize" in refused("--calibration", folder)
    assert "holds no image files" in refused("--quantize", "int8", "--calibration", folder)
    assert "Leave out --context" in refused("--context", 64)


def test_an_output_that_cannot_be_written(saved, folder, refused, tmp_path):
    saved("BertModel")
    assert "folder that exists" in refused(output=tmp_path / "missing" / "model.pte")
    assert "it is a folder" in refused(output=tmp_path)
    assert "would overwrite" in refused(output=folder / "model.safetensors")


def test_a_result_that_differs_is_not_written(saved, refused, monkeypatch):
    saved("ResNetForImageClassification")
    monkeypatch.setattr(ImageClassifier, "results", lambda *_: (torch.eye(3), torch.eye(3) * 1.01))
    assert "DOES NOT match transformers" in refused()


@pytest.mark.parametrize(
    "measure", [comparison.by_perplexity, comparison.by_top_class, comparison.by_similarity]
)
def test_each_measure_passes_noise_and_fails_broken_results(measure):
    torch.manual_seed(0)
    # The large common part would hide any fault from a plain cosine or a relative error.
    expected = 3 * torch.randn(32, 50) + 100
    assert measure(expected + 0.1 * torch.randn(32, 50), expected).ok
    for broken in (expected.roll(1, 0), expected.mean(0).expand(32, -1), expected * torch.nan):
        assert not measure(broken, expected).ok
