"""The code of docs/apps.md, taken from the page. Its C++ runs on x86-64 and under QEMU."""

import functools
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from lowerdeck.verification import relative_error
from lowerdeck_pretrained import compile_pretrained, samples
from models.checkpoints import PROSE, VOCABULARY, save_checkpoint
from phone import builds
from phone.process import Settings

PAGE = Path(__file__).parent.parent / "docs" / "apps.md"
NEW_TOKENS = 12


def block_with(words):
    """Return the page's one block of code that holds these words."""
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```", PAGE.read_text(encoding="utf-8"))
    (found,) = (block for block in blocks if words in block)
    return found


@pytest.fixture(scope="module", params=["x86_64", "cortex-a76"])
def app(request, tmp_path_factory):
    """Build the page's program with the page's command, and return a function that runs it."""
    settings, folder = Settings(request.param), tmp_path_factory.mktemp("app")
    (folder / "app.cpp").write_text(block_with("int main"))
    variables = {
        "CXX": f"{settings.architecture}-linux-gnu-g++",
        "ET": str(builds.wheel_folder(settings.release, settings.architecture)),
    }
    subprocess.run(
        ["sh", "-c", block_with("$CXX")], cwd=folder, env=os.environ | variables, check=True
    )

    def run(path, tokens):
        command = [*settings.emulator, folder / "app", path, *map(str, tokens[0].tolist())]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return list(map(float, result.stdout.split()))

    return run


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Return a function from a model's name or folder to its file, which all processors share."""

    @functools.cache
    def compile_(model, **options):
        path = tmp_path_factory.mktemp("compiled") / "model.pte"
        return compile_pretrained(model, "xnnpack", verify=False, **options).save(path)[0]

    return compile_


@pytest.fixture(scope="module")
def small(compiled, tmp_path_factory):
    """Return a function from a class's name to a small model of it and that model's file."""

    @functools.cache
    def make(class_name, **changes):
        folder = tmp_path_factory.mktemp("checkpoint")
        return save_checkpoint(folder, class_name, **changes), compiled(folder)

    return make


def greedy(model, tokens):
    mask = torch.ones_like(tokens)
    result = model.generate(tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)
    return result[0, 1 if model.config.is_encoder_decoder else tokens.numel() :].tolist()


def random_text(length):
    return torch.randint(1, VOCABULARY, (1, length), generator=torch.manual_seed(0))


def test_a_language_model_continues_a_long_prompt(app, small):
    # These heads are large enough for attention to read only the filled part of the cache.
    model, path = small("Qwen3ForCausalLM", head_dim=64)
    assert app(path, random_text(140)) == greedy(model, random_text(140))


def test_an_encoder_decoder_writes_its_text(app, small):
    model, path = small("BartForConditionalGeneration", init_std=0.6, forced_eos_token_id=None)
    expected = greedy(model, random_text(9))
    assert len(set(expected)) > 1
    assert app(path, random_text(9)) == expected


def test_a_sentence_encoder_embeds_a_text(app, small):
    model, path = small("BertModel")
    expected = model(random_text(9)).last_hidden_state.mean(1)[0]
    assert relative_error(torch.tensor(app(path, random_text(9))), expected) < 1e-4


def test_whispers_preprocessor_makes_the_librarys_features(tmp_path, monkeypatch, on_phone):
    monkeypatch.chdir(tmp_path)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=4)
    extractor.save_pretrained("speech")
    exec(block_with("class LogMel"), {})
    module = on_phone.open(tmp_path / "speech" / "preprocessor.pte")
    for audio in samples.made_audio(16000):
        expected = extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
        assert relative_error(module.run("forward", torch.tensor(audio))[0], expected) < 1e-3


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "auto_class", "text"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", PROSE[:80]),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "translate English to German: Thank you."),
    ],
    ids=["smollm2", "t5"],
)
def test_real_models(app, compiled, name, auto_class, text):
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert app(compiled(name), tokens) == greedy(model, tokens)


@pytest.mark.long
def test_the_chat_model_answers_in_python_and_in_cpp(app, compiled, tmp_path, monkeypatch, capfd):
    path = compiled("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="dynamic-int8")
    monkeypatch.chdir(tmp_path)
    Path("chat").symlink_to(path.parent)
    exec(block_with("TextLLMRunner("), names := {})
    assert "light" in capfd.readouterr().out
    tokenizer = transformers.AutoTokenizer.from_pretrained("chat")
    answer = app(path, tokenizer(names["prompt"], return_tensors="pt").input_ids)
    assert "sky" in tokenizer.decode(list(map(int, answer)))
