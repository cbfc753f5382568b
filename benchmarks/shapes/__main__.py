"""`python -m benchmarks.shapes`, which writes the checkpoints and checks their routing."""

from pathlib import Path

import click

from benchmarks.shapes.checkpoints import SHAPES, write_checkpoint
from benchmarks.shapes.routing import measure_spread
from kvgrove.errors import StartError
from kvgrove.models.folder.hub import locate_model
from kvgrove.models.folder.tokenizer import load_tokenizer
from kvgrove.settings import DEFAULT_MODEL

_ROUTED_TOKENS = 1024
_PROSE = Path(__file__).parents[2] / "docs" / "guide.md"


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(SHAPES)))
@click.option("--layers", type=click.IntRange(1), default=4, show_default=True)
@click.option("--tokenizer", default=DEFAULT_MODEL, show_default=True, help="A model that has it.")
def shapes(out: Path, names: tuple[str, ...], layers: int, tokenizer: str) -> None:
    """Write the shapes named, or all, each to a folder in OUT."""
    try:
        donor = locate_model(tokenizer)
        token_ids = load_tokenizer(donor).encode(_PROSE.read_text()).ids[:_ROUTED_TOKENS]
        for name in names or SHAPES:
            write_checkpoint(SHAPES[name], layers, donor, out / name)
            click.echo(f"Wrote {out / name}")
            for layer, spread in measure_spread(out / name, token_ids).items():
                click.echo(f"  {layer}: {spread}")
                if not spread.is_wide:
                    raise click.ClickException("Too few experts are used for a fair benchmark.")
    except (StartError, OSError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    shapes()
