"""Encoder-decoder models, called as ExecuTorch's speech runner calls them.

No wheel holds that runner, so these tests make its calls through the same C++ `Module`, which
shares no memory between methods.
"""

import numpy as np
import pytest
import torch
from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer
from scipy.io import wavfile
from transformers import (
    AutoFeatureExtractor,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

from lowerdeck.verification import relative_error
from lowerdeck_pretrained import compile_pretrained, samples
from models.checkpoints import PROSE, VOCABULARY
from phone.process import Phone, Settings


@pytest.fixture(scope="module")
def phone():
    with Phone(Settings()) as process:
        yield process


def decode(module, features, most):
    """Return the greedy tokens, from the start token on, and the logits of each step."""
    tokens, ends = module.run("decoder_start_token_id"), module.run("get_eos_ids")
    (encoded,), logits = module.run("encoder", features), []
    for position in range(most):
        inputs = torch.tensor([tokens[-1:]]), encoded, torch.tensor([position])
        logits += module.run("text_decoder", *inputs)
        tokens.append(int(logits[-1].argmax()))
        if tokens[-1] in ends:
            break
    return tokens, torch.cat(logits, dim=1)


@torch.no_grad()
def check_in_turn(module, model, inputs, most):
    """Decode each input with one file, compare with the library, and return the tokens."""
    texts = []
    for features in inputs:
        tokens, logits = decode(module, features, most)
        expected = model(features, decoder_input_ids=torch.tensor([tokens[:-1]])).logits
        assert relative_error(logits, expected) < 1e-4
        assert expected.argmax(-1)[0].tolist() == tokens[1:]
        texts.append(tokens)
    return texts


def test_a_second_utterance_leaves_nothing_of_the_first(saved, pretrained, output, phone):
    model = saved("WhisperForConditionalGeneration")
    pretrained()
    check_in_turn(phone.open(output), model, torch.randn(3, 1, 16, 100), 32)
    assert {"tokenizer.json", "preprocessor_config.json"} <= {
        x.name for x in output.parent.iterdir()
    }


@pytest.mark.parametrize("family", ["T5", pytest.param("Bart", marks=pytest.mark.long)])
def test_sentences_of_every_length_follow_each_other(family, saved, pretrained, output, phone):
    model = saved(f"{family}ForConditionalGeneration")
    pretrained("--context", 40)
    sentences = [torch.randint(1, VOCABULARY, (1, length)) for length in (40, 3, 1, 17)]
    check_in_turn(phone.open(output), model, sentences, 12)


def test_the_encoders_output_is_read_only_at_position_0(saved, folder):
    saved("WhisperForConditionalGeneration")
    program = compile_pretrained(folder, "xnnpack").program
    # Selecting between the two branches' results would cost a projection for every token.
    assert "aten::where.self_out" not in program.report.kernel_calls
    methods = program.methods
    encoded, token = methods["encoder"].run(torch.randn(1, 16, 100)), torch.tensor([[5]])
    methods["text_decoder"].run(token, encoded, torch.tensor([0]))
    with_it, without = (
        methods["text_decoder"].run(token, x, torch.tensor([1])) for x in (encoded, encoded * 0)
    )
    assert torch.equal(with_it, without)


def test_speech_is_calibrated_on_recordings(saved, pretrained, tmp_path):
    saved("WhisperForConditionalGeneration", init_std=0.05)
    (tmp_path / "clips").mkdir()
    stereo = np.random.default_rng(0).integers(-9000, 9000, (66150, 2), dtype=np.int16)
    wavfile.write(tmp_path / "clips" / "Call.WAV", 44100, stereo)
    assert "perplexity" in pretrained(
        "--quantize", "dynamic-int8", "--calibration", tmp_path / "clips"
    )


def test_text_is_calibrated_on_lines(saved, pretrained, tmp_path):
    saved("T5ForConditionalGeneration")
    (tmp_path / "lines.txt").write_text(PROSE[:400].replace(". ", ".\n\n"))
    options = "--quantize", "dynamic-int8", "--calibration", tmp_path / "lines.txt"
    assert "perplexity" in pretrained(*options)


def test_a_target_with_one_method_is_refused(saved, pretrained):
    saved("T5ForConditionalGeneration")
    assert "needs the methods encoder and text_decoder" in pretrained(target="tosa", status=1)


@pytest.mark.long
def test_whisper(pretrained, output, phone):
    pretrained(model=(name := "openai/whisper-tiny"))
    extractor = AutoFeatureExtractor.from_pretrained(output.parent)
    inputs = [
        extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
        for audio in samples.made_audio(16000)
    ]
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name)
    tokens, _ = check_in_turn(phone.open(output), model, inputs[::-1], 24)
    runners_tokenizer = CppHFTokenizer()
    runners_tokenizer.load(str(output.with_name("tokenizer.json")))
    assert runners_tokenizer.decode(tokens[0]) == "<|startoftranscript|>"


@pytest.mark.long
def test_t5(pretrained, output, phone):
    pretrained(model=(name := "google-t5/t5-small"))
    model, tokenizer = (x.from_pretrained(name) for x in (AutoModelForSeq2SeqLM, AutoTokenizer))
    assert output.stat().st_size < 1.02 * sum(weight.nbytes for weight in model.parameters())
    texts = ["The house by the river is wonderful, and we want to buy it.", "Thank you."]
    inputs = [
        tokenizer(f"translate English to German: {text}", return_tensors="pt").input_ids
        for text in texts
    ]
    results = check_in_turn(phone.open(output), model, inputs, 40)
    assert results == [model.generate(x, max_new_tokens=40)[0].tolist() for x in inputs]
    runners_tokenizer = CppSPTokenizer()
    runners_tokenizer.load(str(output.with_name("spiece.model")))
    assert runners_tokenizer.encode(texts[1], 0, 1) == tokenizer(texts[1]).input_ids
