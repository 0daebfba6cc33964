"""The benchmarks' command line."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import click
import cpuinfo  # type: ignore[import-untyped]

from benchmarks import ethosu, hifi, memory, quantized, rivals, scaling, tosa, xnnpack
from benchmarks.processes import prepare_process
from benchmarks.suite import Settings, Suite
from models.zoo import ZOO

SUITES: dict[str, Suite] = {
    "xnnpack": xnnpack.run,
    "rivals": rivals.run,
    "tosa": tosa.run,
    "hifi": hifi.run,
    "ethosu": ethosu.run,
    "quantized": quantized.run,
    "scaling": scaling.run,
    "memory": memory.run,
}


@click.command()
@click.argument("models", type=click.Choice(list(ZOO)), nargs=-1, metavar="[MODEL]...")
@click.option(
    "--suite",
    "suites",
    type=click.Choice(list(SUITES)),
    multiple=True,
    help="Run only this suite. May be repeated.",
)
@click.option(
    "--peer-cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder that keeps the peer's files and compile times between runs.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=3.0,
    show_default=True,
    help="How long to time each model at each thread count.",
)
def main(
    models: tuple[str, ...], suites: tuple[str, ...], peer_cache: Path | None, seconds: float
) -> None:
    """Measure the named zoo models, or all of them, and print Markdown tables."""
    prepare_process()
    click.echo(_describe_machine())
    with tempfile.TemporaryDirectory(prefix="lowerdeck-bench-") as folder:
        settings = Settings(models or tuple(ZOO), Path(folder), peer_cache, seconds)
        for name in suites or SUITES:
            for table in SUITES[name](settings):
                click.echo(f"\n{table}")


def _describe_machine() -> str:
    cpu = cpuinfo.get_cpu_info()
    versions = ", ".join(f"{name} {version(name)}" for name in ("lowerdeck", "torch", "executorch"))
    return f"{cpu['brand_raw']}, {cpu['count']} logical cores; {versions}."


if __name__ == "__main__":
    main(prog_name="./dev bench")
