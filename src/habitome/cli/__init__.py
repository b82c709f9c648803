"""The command line: options in, one library call, a short summary out.

Commands import the library inside their bodies, so that `habitome --help` stays quick.
"""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

from habitome import __version__
from habitome.cli import (
    check,
    demo,
    evaluate,
    features,
    habitats,
    icc,
    manifest,
    maps,
    model,
    predict,
    prepare,
    screen,
    study,
)
from habitome.cli.lists import CommandWithLists
from habitome.errors import InputError

REFUSED = 2
INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (
    demo,
    manifest,
    check,
    prepare,
    maps,
    screen,
    icc,
    habitats,
    features,
    evaluate,
    model,
    study,
    predict,
):
    name = module.__name__.rpartition(".")[2]
    app.command(name, cls=CommandWithLists, no_args_is_help=module is not demo)(module.command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"habitome {__version__}")
        raise typer.Exit


@app.callback()
def _introduce(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """From scans and tumour masks to precise features, habitats and an evaluated model."""


def main() -> None:
    # Sweeping the libraries' million objects, while they load and again at exit, would add half a
    # second to a run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("habitome").setLevel(logging.INFO)
    # Redirected on Windows, it cannot encode every name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(REFUSED)
    except MemoryError:
        typer.echo(
            "Error: Out of memory. Use fewer --jobs or --features, or a larger --spacing.", err=True
        )
        sys.exit(REFUSED)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            typer.echo("Stopped. Run the same command again to continue.", err=True)
            # Every file is written whole, so running threads need not be awaited.
            os._exit(INTERRUPTED)
        raise
