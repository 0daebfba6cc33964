"""The time for each token of Whisper and T5, as `lowerdeck pretrained` compiles them."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table, at_least
from benchmarks.timing import median_ratio, time_interleaved

_WHISPER = "openai/whisper-tiny"
_MODELS = {_WHISPER: "AutoModelForSpeechSeq2Seq", "google-t5/t5-small": "AutoModelForSeq2SeqLM"}
_POSITION = 16
_LEAST_GAIN = 3
"""How many times faster Whisper's token is to be than one that projects the encoder's output."""


def run(settings: Settings) -> Results:
    rows, targets = [], []
    for name in _MODELS:
        for scheme in (None, "dynamic-int8"):
            first, later, eager = in_fresh_process(_token_seconds, name, scheme, settings)
            gain, over_eager = median_ratio(first, later), median_ratio(eager, later)
            rows.append(
                {
                    "Model": name,
                    "Scheme": scheme or "float32",
                    "A token, ms": f"{min(later) * 1000:.1f}",
                    "At position 0, ms": f"{min(first) * 1000:.1f}",
                    "Speed-up over position 0": f"{gain:.2f}",
                    "Speed-up over transformers": f"{over_eager:.2f}",
                }
            )
            if name == _WHISPER and not scheme:
                targets.append(at_least(f"{name}: speed-up over position 0", gain, _LEAST_GAIN))
    return Results([Table("The decoder's time for a token", rows)], targets)


@torch.no_grad()
def _token_seconds(name: str, scheme: str | None, settings: Settings) -> list[list[float]]:
    """Time the file at position 0, the file at a later position, and the library at that one."""
    # These libraries take seconds to load, so only the timing process imports them.
    import transformers
    from executorch.extension.pybindings import portable_lib

    from lowerdeck_pretrained import compile_pretrained

    folder = settings.folder / name.replace("/", "-")
    folder.mkdir(exist_ok=True)
    path, *_ = compile_pretrained(name, "xnnpack", quantize=scheme).save(folder / "model.pte")
    portable_lib._unsafe_reset_threadpool(1)
    program = portable_lib._load_program(str(path))
    features = torch.randn(1, 80, 3000) if name == _WHISPER else torch.randint(100, 999, (1, 64))
    (encoded,) = program.load_method("encoder")([features])
    decoder, token = program.load_method("text_decoder"), torch.tensor([[100]])

    def at(position: int) -> Callable[[], object]:
        inputs = [token, encoded, torch.tensor([position])]
        return lambda: decoder(inputs)

    model: Any = getattr(transformers, _MODELS[name]).from_pretrained(name, dtype=torch.float32)
    cache = model(decoder_input_ids=token.expand(1, _POSITION), encoder_outputs=(encoded,)).cache

    def eager() -> None:
        model(decoder_input_ids=token, encoder_outputs=(encoded,), cache=cache)
        cache.crop(-1)

    return time_interleaved([at(0), at(_POSITION), eager], settings.seconds)
