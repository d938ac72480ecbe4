"""Python envs. `recipe`, `contract`, `group` and `worker` run in workers, and import no JAX."""
