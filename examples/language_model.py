"""Compiles SmolLM2 as `lowerdeck pretrained` does, and generates text on the stock runtime.

The file's one method takes up to 128 tokens and the first one's position, and holds the cache.
"""

import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib
from humanize import naturalsize
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from lowerdeck_pretrained import compile_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
NEW_TOKENS, SCORED_TOKENS = 48, 512
# English prose that every Python has: parts of the language reference that share no text.
SCORED_TOPICS = ("execmodel", "objects")
CALIBRATION_TOPICS = ("calls", "comparisons", "import", "try", "function", "class", "assignment")

EAGER, FLOAT = "eager PyTorch", "float32"
CALIBRATED = ", calibrated"
VARIANTS = (FLOAT, "dynamic-int8", "dynamic-int4", "dynamic-int4" + CALIBRATED)

Step = Callable[[Tensor, Tensor], Tensor]
"""A function that takes tokens and the first one's position, and scores the token after them."""


@dataclass(frozen=True)
class Generator:
    step: Step

    @staticmethod
    def load(path: Path) -> "Generator":
        """Load a file as an application does."""
        module = portable_lib._load_for_executorch(str(path))
        return Generator(lambda tokens, start: module.forward([tokens, start])[0][:, -1])

    @staticmethod
    def in_pytorch(model: Any) -> "Generator":
        """Run a model of `transformers` with the library's own cache, for one text."""
        cache = DynamicCache(config=model.config)
        return Generator(lambda tokens, _: model(tokens, cache=cache, logits_to_keep=1).logits[0])

    def generate(self, prompt: Sequence[int], count: int) -> tuple[list[int], float, float]:
        """Return the greedy tokens, and the tokens per second of prefill and of decoding."""
        began = time.perf_counter()
        tokens = [int(self.step(torch.tensor([prompt]), torch.tensor([0])).argmax())]
        prefilled = time.perf_counter()
        for position in range(len(prompt), len(prompt) + count - 1):
            scores = self.step(torch.tensor([tokens[-1:]]), torch.tensor([position]))
            tokens.append(int(scores.argmax()))
        decoding = time.perf_counter() - prefilled
        return tokens, len(prompt) / (prefilled - began), (count - 1) / decoding

    def perplexity(self, text: Sequence[int]) -> float:
        scores = [
            self.step(torch.tensor([[token]]), torch.tensor([position]))
            for position, token in enumerate(text[:-1])
        ]
        return math.exp(F.cross_entropy(torch.cat(scores), torch.tensor(text[1:])))


@dataclass(frozen=True)
class Measurement:
    prefill_rate: float
    decode_rate: float
    perplexity: float
    file_bytes: int | None = None
    compile_seconds: float | None = None


def text_of(names: Sequence[str]) -> str:
    """Return these topics of the language reference, each as one line."""
    return "\n".join(" ".join(topics[name].split()) for name in names)


@torch.no_grad()
def measure(
    variants: Sequence[str] = VARIANTS, scored_tokens: int = SCORED_TOKENS
) -> dict[str, Measurement]:
    """Print the text that each variant generates, and measure it and PyTorch."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    pretrained = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = tokenizer(text_of(SCORED_TOPICS))["input_ids"][:scored_tokens]
    generated = {}

    def generate(name: str, generator: Generator) -> tuple[float, float]:
        generated[name], prefill_rate, decode_rate = generator.generate(prompt, NEW_TOKENS)
        print(f"{name}: {tokenizer.decode(generated[name])}\n")
        return prefill_rate, decode_rate

    def compile_and_run(name: str, path: Path) -> Measurement:
        notes = path.with_name("calibration.txt")
        notes.write_text(text_of(CALIBRATION_TOPICS), encoding="utf-8")
        scheme, began = name.removesuffix(CALIBRATED), time.perf_counter()
        compile_pretrained(
            MODEL,
            "xnnpack",
            quantize=None if scheme == FLOAT else scheme,
            calibration=[notes] if name.endswith(CALIBRATED) else [],
            verify=False,
        ).save(path)
        seconds, generator = time.perf_counter() - began, Generator.load(path)
        perplexity = generator.perplexity(text)
        return Measurement(*generate(name, generator), perplexity, path.stat().st_size, seconds)

    with tempfile.TemporaryDirectory() as folder:
        files = {name: compile_and_run(name, Path(folder, f"{name}.pte")) for name in variants}
    scores = pretrained(torch.tensor([text[:-1]]), use_cache=False).logits[0]
    perplexity = math.exp(F.cross_entropy(scores, torch.tensor(text[1:])))
    eager = Measurement(*generate(EAGER, Generator.in_pytorch(pretrained)), perplexity)
    if FLOAT in generated and generated[FLOAT] != generated[EAGER]:
        raise RuntimeError("In float32, the greedy tokens differ from PyTorch's.")
    return {EAGER: eager, **files}


def table_rows(measurements: Mapping[str, Measurement]) -> list[dict[str, str]]:
    return [
        {
            "Scheme": name,
            "Prefill, tokens/s": f"{each.prefill_rate:.0f}",
            "Decode, tokens/s": f"{each.decode_rate:.1f}",
            "Perplexity": f"{each.perplexity:.2f}",
            "Over float": f"{each.perplexity / measurements[EAGER].perplexity:.3f}",
            "File": naturalsize(each.file_bytes) if each.file_bytes else "",
            "Compile, s": f"{each.compile_seconds:.1f}" if each.compile_seconds else "",
        }
        for name, each in measurements.items()
    ]


def main() -> None:
    print(tabulate(table_rows(measure()), headers="keys", disable_numparse=True))
    print(f"In float32, all {NEW_TOKENS} greedy tokens equal PyTorch's.")


if __name__ == "__main__":
    main()
