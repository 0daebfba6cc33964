"""Compiles SmolLM2 with a static cache, and generates text with it on the stock runtime.

One file holds two methods, over one copy of the weights and one cache: `prefill` reads a prompt of
any length, and `decode` takes one token.
"""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
CONTEXT, LONGEST_PROMPT, NEW_TOKENS, SCORED_TOKENS = 2048, 128, 48, 256
SCHEMES = (None, "dynamic-int8", "dynamic-int4")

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


@torch.no_grad()
def measure() -> list[dict[str, str]]:
    """Print the text that each scheme generates, and return a table row for it and for PyTorch."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    pretrained = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = NextToken(pretrained, CONTEXT).eval().requires_grad_(False)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    # English prose that every Python has: the language reference on its execution model.
    text = tokenizer(" ".join(topics["execmodel"].split()))["input_ids"][:SCORED_TOKENS]
    methods = export_methods(model, LONGEST_PROMPT)

    def evaluate(name: str, generator: Generator) -> tuple[list[int], dict[str, str]]:
        perplexity = generator.perplexity(text)
        tokens, prefill_rate, decode_rate = generator.generate(prompt, NEW_TOKENS)
        print(f"{name}: {tokenizer.decode(tokens)}\n")
        return tokens, {
            "Scheme": name,
            "Prefill, tokens/s": f"{prefill_rate:.0f}",
            "Decode, tokens/s": f"{decode_rate:.1f}",
            "Perplexity": f"{perplexity:.2f}",
        }

    rows, generated = [], []
    with tempfile.TemporaryDirectory() as folder:
        for scheme in SCHEMES:
            path, began = Path(folder, f"{scheme}.pte"), time.perf_counter()
            quantize = ld.Quantize(scheme) if scheme else None
            ld.compile(methods, target="xnnpack", quantize=quantize).save(path)
            seconds, size = time.perf_counter() - began, naturalsize(path.stat().st_size)
            tokens, row = evaluate(scheme or "float32", Generator.load(path))
            generated.append(tokens)
            rows.append(row | {"File": size, "Compile, s": f"{seconds:.1f}"})
    # PyTorch runs last: it fills the model's cache, which would become a file's initial state.
    expected, row = evaluate("eager PyTorch", Generator(model, model))
    if generated[0] != expected:
        raise RuntimeError("In float32, the greedy tokens differ from PyTorch's.")
    return [row, *rows]


def main() -> None:
    print(tabulate(measure(), headers="keys", disable_numparse=True))
    print(f"In float32, all {NEW_TOKENS} greedy tokens equal PyTorch's.")


if __name__ == "__main__":
    main()
