"""Compiles SmolLM2 with a static cache, and generates text with it on the stock runtime.

One file holds two methods, over one copy of the weights and one cache: `prefill` reads a prompt of
any length, and `decode` takes one token.
"""

import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from executorch.extension.pybindings import portable_lib
from humanize import naturalsize
from tabulate import tabulate
from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import lowerdeck as ld

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
CONTEXT, LONGEST_PROMPT, NEW_TOKENS, SCORED_TOKENS = 2048, 128, 48, 512
CALIBRATION_CONTEXT, CALIBRATION_PROMPT = 512, 64
# English prose that every Python has: parts of the language reference that share no text.
SCORED_TOPICS = ("execmodel", "objects")
CALIBRATION_TOPICS = ("calls", "comparisons", "import", "try", "function", "class", "assignment")

EAGER, FLOAT = "eager PyTorch", "float32"
CALIBRATED = ", calibrated"
VARIANTS = (FLOAT, "dynamic-int8", "dynamic-int4", "dynamic-int4" + CALIBRATED)

Step = Callable[[Tensor, Tensor], Tensor]
"""A function that takes tokens and the first one's position, and scores the token after them."""


class NextToken(nn.Module):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        model.generation_config.cache_implementation = "static"
        model.generation_config.use_cache = True
        self.cached = TorchExportableModuleWithStaticCache(model, 1, context)

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        scores: Tensor = self.cached(input_ids=tokens, cache_position=start)
        return scores[:, -1]


def export_methods(model: NextToken, longest_prompt: int) -> dict[str, ExportedProgram]:
    tokens, start = torch.zeros(1, 3, dtype=torch.int64), torch.tensor([0])
    shapes = ({1: torch.export.Dim("length", max=longest_prompt)}, None)
    return {
        "prefill": torch.export.export(model, (tokens, start), dynamic_shapes=shapes),
        "decode": torch.export.export(model, (tokens[:, :1].clone(), start)),
    }


@dataclass(frozen=True)
class Generator:
    prefill: Step
    decode: Step

    @staticmethod
    def load(path: Path) -> "Generator":
        """Load a file as an application does. The methods of one program share their state."""
        program = portable_lib._load_program(str(path))

        def step(name: str) -> Step:
            method = program.load_method(name)
            # The method borrows the program's memory, so the default argument keeps that alive.
            return lambda tokens, start, owner=program: method([tokens, start])[0]  # type: ignore[misc]

        return Generator(step("prefill"), step("decode"))

    def generate(self, prompt: Sequence[int], count: int) -> tuple[list[int], float, float]:
        """Return the greedy tokens, and the tokens per second of prefill and of decoding."""
        began = time.perf_counter()
        tokens = [int(self.prefill(torch.tensor([prompt]), torch.tensor([0])).argmax())]
        prefilled = time.perf_counter()
        for position in range(len(prompt), len(prompt) + count - 1):
            scores = self.decode(torch.tensor([tokens[-1:]]), torch.tensor([position]))
            tokens.append(int(scores.argmax()))
        decoding = time.perf_counter() - prefilled
        return tokens, len(prompt) / (prefilled - began), (count - 1) / decoding

    def perplexity(self, text: Sequence[int]) -> float:
        scores = [
            self.decode(torch.tensor([[token]]), torch.tensor([position]))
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


def tokens_of(tokenizer: Any, names: Sequence[str], each: int) -> list[list[int]]:
    """Return the first tokens of each of these topics of the language reference."""
    return [tokenizer(" ".join(topics[name].split()))["input_ids"][:each] for name in names]


def calibration_batches(texts: Sequence[Sequence[int]]) -> list[tuple[Tensor, Tensor]]:
    """Return the calls of `prefill` that read each text, piece by piece, into the cache."""
    return [
        (torch.tensor([text[start : start + CALIBRATION_PROMPT]]), torch.tensor([start]))
        for text in texts
        for start in range(0, len(text), CALIBRATION_PROMPT)
    ]


@torch.no_grad()
def measure(
    variants: Sequence[str] = VARIANTS, scored_tokens: int = SCORED_TOKENS
) -> dict[str, Measurement]:
    """Print the text that each variant generates, and measure it and PyTorch."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    pretrained = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = NextToken(pretrained, CONTEXT).eval().requires_grad_(False)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = [*chain(*tokens_of(tokenizer, SCORED_TOPICS, scored_tokens))][:scored_tokens]
    # The methods share their weights, so calibrating one of them serves both.
    batches = calibration_batches(tokens_of(tokenizer, CALIBRATION_TOPICS, CALIBRATION_CONTEXT))
    methods = export_methods(model, LONGEST_PROMPT)
    generated = {}

    def generate(name: str, generator: Generator) -> tuple[float, float]:
        generated[name], prefill_rate, decode_rate = generator.generate(prompt, NEW_TOKENS)
        print(f"{name}: {tokenizer.decode(generated[name])}\n")
        return prefill_rate, decode_rate

    def compile_and_run(name: str, path: Path) -> Measurement:
        calibration = {"prefill": batches} if name.endswith(CALIBRATED) else None
        scheme, began = name.removesuffix(CALIBRATED), time.perf_counter()
        quantize = None if scheme == FLOAT else ld.Quantize(scheme, calibration)
        ld.compile(methods, target="xnnpack", quantize=quantize).save(path)
        seconds, generator = time.perf_counter() - began, Generator.load(path)
        perplexity = generator.perplexity(text)
        return Measurement(*generate(name, generator), perplexity, path.stat().st_size, seconds)

    with tempfile.TemporaryDirectory() as folder:
        files = {name: compile_and_run(name, Path(folder, f"{name}.pte")) for name in variants}
    # PyTorch runs last: it fills the model's cache, which would become a file's initial state.
    scores = pretrained(torch.tensor([text[:-1]]), use_cache=False).logits[0]
    perplexity = math.exp(F.cross_entropy(scores, torch.tensor(text[1:])))
    eager = Measurement(*generate(EAGER, Generator(model, model)), perplexity)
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
