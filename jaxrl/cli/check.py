"""`jaxrl check`, which compares a config's GPU kernels with XLA."""

from typing import Annotated

import typer

from jaxrl.cli.arguments import ConfigArgument, Overrides
from jaxrl.errors import ConfigError


def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    serve: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Compare a config's GPU kernels with XLA anew. On a CPU they are emulated."""
    from jaxrl.plan.loading import load_to_run

    loaded = load_to_run(config, overrides, join=False) if serve is None else None

    from jaxrl.plan.acceleration import plug_in
    from jaxrl.plan.start import prepare

    if (kernels := plug_in()) is None:
        raise ConfigError("There is nothing to check: this copy of jaxrl has no kernels.")
    if loaded is None:
        return kernels.serve(serve or 0)
    with prepare(loaded, join=False, opens_device=False):
        lines, failures = zip(*kernels.check_anew(loaded), strict=True)
    print("\n".join(lines))
    raise typer.Exit(any(failures))
