"""Compiles a pretrained sentence encoder, and finds the closest of some sentences with it."""

import itertools
import logging
import time
import timeit
from collections.abc import Callable

import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch.export import Dim

import lowerdeck as ld

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SENTENCES = [
    "How do I make my phone's battery last longer?",
    "The orchestra tuned up while the audience found their seats.",
    "Knead the dough for ten minutes, then leave it somewhere warm until it has doubled in size.",
    "Tips for saving power on a mobile device",
    "Heavy snow has closed the mountain pass.",
    "Bread needs time to rise.",
]

Tokens = dict[str, Tensor]


def main() -> None:
    print(f"Loading {MODEL}")
    model, tokenize = load_model()
    tokenized = [tokenize(sentence) for sentence in SENTENCES]

    length = Dim("length", min=2, max=MAX_TOKENS)
    start = time.perf_counter()
    program = ld.compile(
        model,
        kwargs=tokenized[0],
        target="xnnpack",
        dynamic_shapes={name: {1: length} for name in tokenized[0]},
    )
    seconds = time.perf_counter() - start
    print(f"Exported and compiled in {seconds:.1f} s\n\n{program.report}\n")

    rows = [compare(program, model, tokens) for tokens in tokenized]
    print(tabulate(rows, headers="keys", floatfmt=("", ".1e", ".1f", ".1f")))
    print("The compiled model's times include the trip to the runtime's process and back.\n")

    print_closest_pairs([embed(program, tokens) for tokens in tokenized])


def load_model() -> tuple[nn.Module, Callable[[str], Tokens]]:
    # transformers imports optional packages that warn as they load.
    logging.disable(logging.WARNING)
    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).requires_grad_(False)
    return model, lambda sentence: dict(tokenizer(sentence, return_tensors="pt"))


def compare(program: ld.Program, model: nn.Module, tokens: Tokens) -> dict[str, float]:
    """Return the error against PyTorch on one sentence, and the time that each side takes."""
    result = program.verify(per_layer=False, **tokens)
    if not result.ok:
        raise SystemExit(str(result))
    return {
        "Tokens": tokens["input_ids"].shape[1],
        "Error against PyTorch": max(output.error for output in result.outputs),
        "Compiled, ms": best_milliseconds(lambda: program.run(**tokens)),
        "PyTorch, ms": best_milliseconds(lambda: model(**tokens)),
    }


def best_milliseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=10)) * 1000


def embed(program: ld.Program, tokens: Tokens) -> Tensor:
    """Return a sentence's embedding: the mean of its tokens' vectors, at unit length."""
    return F.normalize(program.run(**tokens).last_hidden_state[0].mean(dim=0), dim=0)


def print_closest_pairs(embeddings: list[Tensor]) -> None:
    pairs = itertools.combinations(zip(SENTENCES, embeddings, strict=True), 2)
    scored = [(float(x @ y), first, second) for (first, x), (second, y) in pairs]
    print("Closest in meaning, by the compiled model (cosine similarity):")
    for similarity, first, second in sorted(scored, reverse=True)[:2]:
        print(f"  {similarity:.2f}  {first}\n        {second}")


if __name__ == "__main__":
    main()
