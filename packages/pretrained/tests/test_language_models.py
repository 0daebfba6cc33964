"""Causal language models, in ExecuTorch's own `TextLLMRunner`."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lowerdeck import LowerdeckError
from lowerdeck.verification import relative_error
from lowerdeck_pretrained import compile_pretrained
from models.checkpoints import PROSE, VOCABULARY, tokenizer

CHUNK = 128
QUICK_FAMILIES = ["Qwen2", "Gemma2", "Gemma3", "Phi"]
OTHER_FAMILIES = [
    "Qwen3",
    "Qwen3Moe",
    "Phi3",
    "Mistral",
    "Olmo2",
    "Granite",
    "GPTNeoX",
    "OPT",
    "Falcon",
]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def prompt_of(count, start, tokenizer):
    """Return a text of exactly `count` tokens, and those tokens."""
    tokens = tokenizer(PROSE[start:][: 12 * count])["input_ids"][:count]
    text = tokenizer.decode(tokens)
    assert tokenizer(text)["input_ids"] == tokens
    return text, tokens


def ascii_only(model, folder):
    """Make a random model write only ASCII, since the runner's callback takes whole letters."""
    pieces = tokenizer().batch_decode([[token] for token in range(VOCABULARY)])
    is_text = torch.tensor([piece.isascii() and piece.isprintable() for piece in pieces])
    is_text[0] = False
    model.get_output_embeddings().weight[~is_text] *= 0.01
    model.save_pretrained(folder)
    return model


def check_conversation(runner, model, tokenizer, greedy, count):
    """Check long and short prompts, after a reset and after earlier text."""
    # The second prompt ends with a chunk of one token, and the last two meet a used cache.
    for length, start in ((CHUNK + 40, 0), (CHUNK + 1, 900), (1, 300), (9, 2000)):
        runner.reset()
        text, tokens = prompt_of(length, start, tokenizer)
        answer = greedy(model, tokens, count)
        assert runner.generate(text, count) == tokenizer.decode(answer)
    # The runner has not read the last token of its answer.
    text, more = prompt_of(5, 4000, tokenizer)
    expected = greedy(model, [*tokens, *answer[:-1], *more], count)
    assert runner.generate(text, count) == tokenizer.decode(expected)


@pytest.mark.parametrize("family", [*QUICK_FAMILIES, *map(long, OTHER_FAMILIES)])
def test_greedy_text_of_small_models(
    family, saved, folder, pretrained, output, stock_runner, greedy
):
    model = ascii_only(saved(f"{family}ForCausalLM"), folder)
    assert "Matches transformers" in pretrained()
    check_conversation(stock_runner(output), model, tokenizer(), greedy, 20)


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", long("HuggingFaceTB/SmolLM2-135M-Instruct")]
)
def test_greedy_text_of_real_models(name, pretrained, output, stock_runner, greedy):
    pretrained(model=name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert output.stat().st_size < 1.02 * sum(weight.nbytes for weight in model.parameters())
    check_conversation(stock_runner(output), model, AutoTokenizer.from_pretrained(name), greedy, 12)


def test_generation_stops_at_each_end_token(
    saved, folder, pretrained, output, stock_runner, greedy
):
    model = ascii_only(saved("LlamaForCausalLM"), folder)
    prompts = [prompt_of(6, start, tokenizer()) for start in (0, 500)]
    ends = [greedy(model, tokens, 8)[-1] for _, tokens in prompts]
    model.generation_config.eos_token_id = ends
    model.save_pretrained(folder)
    pretrained()
    runner, answers = stock_runner(output), [greedy(model, tokens, 30) for _, tokens in prompts]
    assert [answer[-1] for answer in answers] == ends
    for (text, _), answer in zip(prompts, answers, strict=True):
        runner.reset()
        assert runner.generate(text, 30) == tokenizer().decode(answer)


@pytest.mark.parametrize(
    ("class_name", "context"), [("Gemma3ForCausalLM", 200), ("GPT2LMHeadModel", 24)]
)
def test_any_split_of_a_text_fills_the_context_alike(saved, folder, class_name, context):
    model = saved(class_name)
    program = compile_pretrained(folder, "xnnpack", context=context).program
    (chunk,) = program.report.constant_methods["get_max_seq_len"]
    assert chunk == min(CHUNK, context)
    draw = random.Random(0)
    for first in (chunk, 1, 2):
        tokens, start, count = torch.randint(VOCABULARY, (1, context)), 0, first
        expected = model(tokens).logits
        while start < context:
            end = min(start + count, context)
            logits = program.run(tokens[:, start:end], torch.tensor([start]))
            assert relative_error(logits, expected[:, end - 1 : end]) < 1e-4
            start, count = end, draw.choice([1, 1, 3, 17, chunk])
    for position, count in ((context, 1), (context - 1, 2), (-1, 1)):
        with pytest.raises(LowerdeckError, match=f"context of {context} tokens is full"):
            program.run(tokens[:, :count], torch.tensor([position]))


def test_a_context_beyond_the_models_positions_is_refused(saved, pretrained, output):
    saved("GPT2LMHeadModel")
    assert "positions for 512 tokens" in pretrained("--context", 513, status=1)
    assert not any(output.parent.iterdir())


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        (LONG_ROPE | {"original_max_position_embeddings": 160, "factor": 3.2}, 160),
        ({"rope_type": "dynamic", "factor": 2.0}, 512),
    ],
    ids=["longrope", "dynamic"],
)
def test_the_context_ends_where_the_positions_would_be_rescaled(saved, folder, rope, limit):
    """Beyond that point the library computes the whole cache again, which a runner cannot do."""
    saved("LlamaForCausalLM", rope_parameters=rope | {"rope_theta": 1e4})
    report = compile_pretrained(folder, "xnnpack").program.report
    assert report.constant_methods["get_max_context_len"] == (limit,)


@pytest.mark.parametrize(("family", "masks"), [("Llama", 1), ("Gemma2", 2)])
def test_a_token_costs_only_what_it_must(saved, folder, family, masks):
    """The cache is written in place. Only its filled part is masked, and that is read once."""
    saved(f"{family}ForCausalLM", head_dim=64, tie_word_embeddings=True)
    report = compile_pretrained(folder, "xnnpack").program.report
    layers, key_heads = 2, 2
    assert report.kernel_calls["aten::index_put_"] == 2 * layers
    assert report.kernel_calls["aten::empty.out"] == layers * (2 * key_heads + 1) + 2 * masks
    assert not {each.op for each in report.fallbacks} & {"le", "gt", "where"}
    left = {each.op for each in report.fallbacks if not each.is_bookkeeping}
    assert left == {"embedding", "index_copy_", "slice"}


def test_quantizing_with_and_without_calibration(saved, folder, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
    model = saved("LlamaForCausalLM", **sizes)
    (tmp_path / "notes.txt").write_text(PROSE[:4000].replace(". ", ".\r\n"), encoding="utf-16")
    tokens = torch.tensor([prompt_of(48, 5000, tokenizer())[1]])
    errors = []
    for calibration in ((), tmp_path / "notes.txt"):
        compiled = compile_pretrained(
            folder, "xnnpack", quantize="dynamic-int4", calibration=calibration
        )
        assert "perplexity" in str(compiled)
        steps = [compiled.program.run(tokens[:, [i]], torch.tensor([i])) for i in range(48)]
        errors.append(relative_error(torch.cat(steps, dim=1), model(tokens).logits))
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.long
@pytest.mark.parametrize(("scheme", "megabytes"), [("dynamic-int8", 145), ("dynamic-int4", 94)])
def test_a_quantized_chat_model_answers(scheme, megabytes, pretrained, output, stock_runner):
    name, notes = "HuggingFaceTB/SmolLM2-135M-Instruct", output.with_name("notes.txt")
    notes.write_text(PROSE)
    calibration = ["--calibration", notes] if scheme == "dynamic-int4" else []
    print(pretrained("--quantize", scheme, *calibration, model=name))
    assert output.stat().st_size < megabytes * 1e6
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    assert "Paris" in stock_runner(output).generate(prompt, 20)


def test_a_target_with_static_shapes_reads_one_token_at_a_time(saved, pretrained, output):
    saved("LlamaForCausalLM")
    text = pretrained("--context", 16, target="tosa", output=output.with_suffix(".tosa"))
    assert "up to 1 in a call" in text
    assert "Matches transformers" in text
