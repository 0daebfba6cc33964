"""A Llama from `transformers` as two methods, for a prompt and for one token, over one cache."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lowerdeck as ld
from lowerdeck.verification import relative_error
from lowerdeck_pretrained.tasks.language_model import NextToken


def llama(**sizes):
    torch.manual_seed(0)
    shared = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 99, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**shared, **sizes)).eval().requires_grad_(False)


def export_methods(model, context, longest_prompt):
    step = NextToken(model, context).eval()
    tokens, start = torch.zeros(1, 3, dtype=torch.int64), torch.tensor([0])
    shapes = ({1: torch.export.Dim("length", max=longest_prompt)}, None)
    return {
        "prefill": torch.export.export(step, (tokens, start), dynamic_shapes=shapes),
        "decode": torch.export.export(step, (tokens[:, :1].clone(), start)),
    }


def decode(program, tokens, start):
    """Return the logits after each token from position `start` on."""
    calls = [(tokens[:, [at]], torch.tensor([at])) for at in range(start, tokens.numel())]
    return torch.cat([program.methods["decode"].run(*call) for call in calls], dim=1)


def test_prefill_and_decode_share_their_cache(tmp_path):
    model = llama(intermediate_size=96, num_key_value_heads=2, initializer_range=0.2)
    program = ld.compile(export_methods(model, context=24, longest_prompt=16), target="xnnpack")
    program.save(path := tmp_path / "model.pte")
    assert path.stat().st_size < 1.3 * sum(weight.nbytes for weight in model.parameters())
    for prompt in (5, 1, 16):
        tokens = torch.randint(99, (1, 24))
        first = program.methods["prefill"].run(tokens[:, :prompt], torch.tensor([0]))
        logits = torch.cat([first, decode(program, tokens, prompt)], dim=1)
        assert relative_error(logits, model(tokens).logits[:, prompt - 1 :]) < 1e-4


def test_calibrating_prefill_serves_decode():
    model = llama(intermediate_size=256, num_key_value_heads=1, tie_word_embeddings=True)
    # The cache is large enough for attention to read only its filled part, in a nested graph.
    methods, texts = export_methods(model, 2048, longest_prompt=64), torch.randint(99, (9, 1, 128))
    batches = [(text[:, at : at + 64], torch.tensor([at])) for text in texts[1:] for at in (0, 64)]
    tokens, errors = texts[0, :, :32], []
    for calibration in (None, {"prefill": batches}):
        quantize = ld.Quantize("dynamic-int4", calibration)
        program = ld.compile(methods, target="xnnpack", quantize=quantize)
        errors.append(relative_error(decode(program, tokens, 0), model(tokens).logits))
    assert errors[1] < 0.9 * errors[0]
