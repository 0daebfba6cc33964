"""The command `lowerdeck pretrained`. It imports the compiler only when it runs."""

from pathlib import Path

import click

from lowerdeck.hookspecs import hookimpl

LOWERDECK_INTERFACE = 2


@hookimpl
def register_commands() -> list[click.Command]:
    return [pretrained]


@click.command()
@click.argument("model")
@click.option("--target", "-t", required=True, help="See `lowerdeck targets`.")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="By default, the last part of MODEL with the target's suffix.",
)
@click.option(
    "--quantize",
    metavar="SCHEME",
    help="One of the target's, such as dynamic-int8 or dynamic-int4 for text, or int8 for images.",
)
@click.option(
    "--calibration",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="Typical inputs: a text file, an image or a WAV file, or a folder of them. "
    "May be repeated.",
)
@click.option(
    "--context",
    type=click.IntRange(min=2),
    help="The most tokens that the file holds.  [default: the model's limit, up to 2048 for a "
    "language model and 512 for others]",
)
@click.option(
    "--option",
    "-O",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    help="A setting of the target; `lowerdeck ops` lists them. May be repeated.",
)
@click.option(
    "--verify/--no-verify",
    default=True,
    show_default=True,
    help="Compare with transformers, and write the file only if it matches.",
)
def pretrained(
    model: str,
    target: str,
    output: Path | None,
    quantize: str | None,
    calibration: tuple[Path, ...],
    context: int | None,
    options: tuple[str, ...],
    verify: bool,
) -> None:
    """Compile MODEL, a name on the Hugging Face hub or a folder, for an app.

    MODEL is a language model, an encoder-decoder for speech or text, a sentence encoder, or a
    classifier of texts or images. Its tokenizer or preprocessor is saved beside the file.
    """
    if any("=" not in option for option in options):
        raise click.UsageError("Write each --option as NAME=VALUE.")

    from lowerdeck_pretrained.compiling import compile_pretrained
    from lowerdeck_pretrained.saving import checked_output

    output = checked_output(output, model, target, calibration)
    compiled = compile_pretrained(
        model,
        target,
        quantize=quantize,
        calibration=calibration,
        context=context,
        options=dict(option.split("=", 1) for option in options),
        verify=verify,
        progress=lambda step: click.echo(step, err=True),
    )
    written = compiled.save(output)
    click.echo(compiled)
    for path in written:
        click.echo(f"Wrote {path}")
