"""`jaxrl check`, which compares a config's GPU kernels with XLA."""

from typing import Annotated

import typer

from jaxrl.cli.arguments import ConfigArgument, Overrides


def check(
    config: ConfigArgument,
    overrides: Overrides = None,
    serve: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Compare a config's GPU kernels with XLA anew. On a CPU they are emulated."""
    if serve is not None:
        from jaxrl.accel.cuda.check import child

        return child.serve(serve)

    from jaxrl.plan.loading import load_to_run

    loaded = load_to_run(config, overrides, join=False)

    from jaxrl.accel.cuda.check.configs import check_anew
    from jaxrl.config.validation import located
    from jaxrl.plan import runtime

    runtime.start(loaded.runtime.model_copy(update={"distributed": None}))
    with located(loaded):
        checks = check_anew(loaded)
    for each in checks:
        group = f"group {each.group + 1}, " * (checks[-1].group > 0)
        if each.verdict is None:
            text = f"no kernel ({each.outcome})"
        elif each.failed:
            text = f"FAILED: {each.outcome}"
        else:
            text = f"passed, with a relative error of {each.error:.1g}"
        print(f"{group}{each.stage}: {text}")
    raise typer.Exit(any(each.failed for each in checks))
