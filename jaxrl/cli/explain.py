"""`jaxrl explain`, which prints a config's plan without training."""

from jaxrl.cli.arguments import AsJson, ConfigArgument, Overrides


def explain(config: ConfigArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say what a config will do, with its warnings. Trains nothing."""
    from jaxrl.plan.loading import load_to_run

    loaded = load_to_run(config, overrides, join=False)

    from jaxrl.config.sweeps import members
    from jaxrl.display import Display
    from jaxrl.plan import explanation
    from jaxrl.plan.description import make_plan
    from jaxrl.plan.start import prepare
    from jaxrl.plan.warm_start import warm_start
    from jaxrl.run.callbacks import callbacks_of
    from jaxrl.storage.files import json_text

    with prepare(loaded, join=False) as builder:
        callbacks_of(loaded)
        batches = builder.batches(members(loaded))
        plan = make_plan(batches, (), [warm_start(batch, Display().warn) for batch in batches])
    print(json_text(plan).rstrip() if as_json else explanation.explain(plan))
    if loaded.tune and not as_json:
        print(f"\nThat is `jaxrl train`. `jaxrl tune`: {explanation.describe_search(loaded.tune)}")
