"""Compares seeded random graphs with PyTorch, after every pass and on every kind of target."""

import itertools
import warnings
from collections import Counter, defaultdict

import click
import torch
from tabulate import tabulate
from torch.fx import config as fx_config
from tqdm import tqdm

import lowerdeck as ld
from lowerdeck.testing import check_random_graph
from lowerdeck.testing.random_models import FAMILIES

_TARGETS = (
    "xnnpack",
    "tosa",
    "xnnpack:int8",
    "tosa:int8",
    "hifi4",
    "hifi5:int8",
    "ethos-u55-128:int8",
    "ethos-u85-256:int8",
    "litert",
    "tflite-micro",
    "tflite-micro:int8",
)
_OUTCOMES = ("right", "refused", "failed")


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET[:SCHEME]]...")
@click.option("--family", type=click.Choice(list(FAMILIES)), default="views", show_default=True)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--count", default=10_000, show_default=True, help="How many graphs.")
@click.option("--in-turn", is_flag=True, help="Give each graph to one target, not to all.")
def main(targets: tuple[str, ...], family: str, first: int, count: int, in_turn: bool) -> None:
    """Print each failure with its seed, and then a table. Exits with 1 if any graph fails."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Recording source lines is a fifth of the time that export takes.
    fx_config.do_not_emit_stack_traces = True
    targets = targets or _TARGETS
    rounds = itertools.cycle([[each] for each in targets] if in_turn else [targets])
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for seed in tqdm(range(first, first + count), disable=None):
        for target in next(rounds):
            outcomes[target][_outcome(seed, target, family)] += 1
    rows = [(target, *(found[each] for each in _OUTCOMES)) for target, found in outcomes.items()]
    click.echo(tabulate(rows, ["target", *_OUTCOMES], "github"))
    raise SystemExit(any(found["failed"] for found in outcomes.values()))


def _outcome(seed: int, target: str, family: str) -> str:
    name, _, scheme = target.partition(":")
    try:
        check_random_graph(seed, name, scheme or None, family=family)
    except ld.UnsupportedError:
        return "refused"
    except Exception as error:
        click.echo(f"Seed {seed} on {target}: {type(error).__name__}: {error}")
        return "failed"
    return "right"


if __name__ == "__main__":
    main(prog_name="./dev fuzz")
