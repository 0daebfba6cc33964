"""Small random models of `transformers`, saved as folders with a tokenizer that is trained here."""

import functools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

VOCABULARY = 400
END = "<|endoftext|>"
"""The tokenizer's only special token, whose id is 0."""
PROSE = " ".join(topics["calls"].split())

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
# Weights of the usual size would give every prompt the same greedy text.
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
_DECODER = _TOKENS | _LAYERS | {"num_key_value_heads": 2, "max_position_embeddings": 512}
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_BOTH_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}
_SEQ2SEQ = _TOKENS | _BOTH_HALVES | {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1}
_TEXT_ENCODER = _TOKENS | _LAYERS | {"max_position_embeddings": 64}

SETTINGS: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _DECODER | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": _DECODER,
    "Qwen3ForCausalLM": _DECODER | {"head_dim": 16},
    "Qwen3MoeForCausalLM": _DECODER
    | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "MistralForCausalLM": _DECODER | {"sliding_window": 16},
    "Gemma2ForCausalLM": _DECODER | _WINDOWS | {"head_dim": 16, "attn_logit_softcapping": 2.0},
    "Gemma3ForCausalLM": _DECODER | _WINDOWS | {"head_dim": 16},
    "PhiForCausalLM": _DECODER,
    "Phi3ForCausalLM": _DECODER | {"sliding_window": 40},
    "Olmo2ForCausalLM": _DECODER,
    "GraniteForCausalLM": _DECODER,
    "GPT2LMHeadModel": _TOKENS | _LAYERS | {"n_positions": 512},
    "GPTNeoXForCausalLM": _DECODER,
    "OPTForCausalLM": _DECODER | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    "FalconForCausalLM": _TOKENS | _LAYERS,
    "MambaForCausalLM": _TOKENS | {"hidden_size": 32, "num_hidden_layers": 1},
    "WhisperForConditionalGeneration": _SEQ2SEQ
    | {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 32},
    "BartForConditionalGeneration": _SEQ2SEQ | {"max_position_embeddings": 64},
    "T5ForConditionalGeneration": _TOKENS
    | {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 1},
    "BertModel": _TEXT_ENCODER,
    "BertForSequenceClassification": _TEXT_ENCODER | {"num_labels": 3},
    "BertForQuestionAnswering": _TEXT_ENCODER,
    "RobertaForMaskedLM": _TEXT_ENCODER,
    "ViTForImageClassification": _LAYERS | {"image_size": 32, "patch_size": 8, "num_labels": 5},
    "ResNetForImageClassification": {
        "embedding_size": 8,
        "hidden_sizes": [16, 16],
        "depths": [1, 1],
        "id2label": dict(enumerate(["cat", "dog", "hen"])),
    },
}
"""The configuration of each class's small model."""


@functools.cache
def tokenizer() -> Any:
    """Return a byte-level tokenizer of `VOCABULARY` tokens."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([PROSE], VOCABULARY, special_tokens=[END], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token=END, pad_token=END
    )


def save_checkpoint(folder: Path, class_name: str, **changes: Any) -> Any:
    """Save a small model of this class with all that the hub would hold, and return the model."""
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**SETTINGS[class_name] | changes))
    model.save_pretrained(folder)
    if model.main_input_name == "pixel_values":
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    else:
        tokenizer().save_pretrained(folder)
    if model.main_input_name == "input_features":
        extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
        extractor.save_pretrained(folder)
    return model.eval().requires_grad_(False)
