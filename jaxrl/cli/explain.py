"""`jaxrl explain`, which prints a config's plan without training."""

from jaxrl.cli.arguments import AsJson, ConfigArgument, Overrides


def explain(config: ConfigArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say what a config will do, with its warnings. Trains nothing."""
    from jaxrl.plan.loading import load_to_run

    loaded = load_to_run(config, overrides, join=False)

    from jaxrl.accel.cuda.check.configs import check_ahead
    from jaxrl.config.sweeps import members
    from jaxrl.config.validation import located
    from jaxrl.plan import explanation, runtime
    from jaxrl.plan.batches import Builder
    from jaxrl.plan.description import make_plan
    from jaxrl.run.callbacks import callbacks_of
    from jaxrl.storage.files import json_text

    runtime.start(loaded.runtime.model_copy(update={"distributed": None}))
    check_ahead(loaded)
    with located(loaded):
        callbacks_of(loaded)
        plan = make_plan(Builder().batches(members(loaded)))
    print(json_text(plan).rstrip() if as_json else explanation.explain(plan))
    if loaded.tune and not as_json:
        print(f"\nThat is `jaxrl train`. `jaxrl tune`: {explanation.describe_search(loaded.tune)}")
