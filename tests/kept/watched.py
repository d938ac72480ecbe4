"""Run a jaxrl command, and then print what it traced, compiled and imported, as JSON."""

import json
import sys

import jax

from jaxrl.cli import main

LIBRARIES = ("flax", "optax", "gymnax", "matplotlib", "seaborn")
seen = []


def note(event, seconds, fun_name=None, **_):
    if event.endswith(("jaxpr_trace_duration", "backend_compile_duration")):
        seen.append(fun_name)


jax.monitoring.register_event_duration_secs_listener(note)
try:
    main(sys.argv[1:])
finally:
    print(json.dumps({"traced": seen, "imported": [x for x in LIBRARIES if x in sys.modules]}))
