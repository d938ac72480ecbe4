"""The command line. A command imports JAX only once its input has been found valid."""

from __future__ import annotations

import atexit
import gc
import re
import signal
import sys
from typing import Annotated

import typer

import jaxrl
from jaxrl.cli import (
    check,
    evaluate,
    explain,
    export,
    listing,
    match,
    record,
    render,
    report,
    train,
    tune,
)
from jaxrl.errors import ConfigError, JaxrlError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command()(explain.explain)
app.command()(check.check)
app.command()(train.resume)
app.command("eval")(evaluate.evaluate)
app.command()(match.match)
app.command(cls=report.SeveralWords)(report.report)
app.command()(render.render)
app.command()(export.export)
app.command()(record.record)
app.command()(tune.tune)
app.command("list")(listing.listing)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"jaxrl {jaxrl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train PPO, DQN, PQN, SAC and TD3 populations in JAX, from a config file."""


def main(args: list[str] | None = None) -> None:
    """Run a command. A `JaxrlError` is printed without a traceback, and sets the exit status."""
    if args is None:
        # A start makes millions of objects that last, and looking through them takes a fifth of it.
        gc.set_threshold(200_000, 20, 100)
        atexit.register(gc.freeze)
        args = sys.argv[1:]
    try:
        if dotted := next(
            filter(None, (re.match(r"--(\w+\.[\w.]+)", word) for word in args)), None
        ):
            raise ConfigError(f"{dotted[0]} is not an option. Write {dotted[1]}=VALUE.")
        app(args, prog_name="jaxrl")
    except JaxrlError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
