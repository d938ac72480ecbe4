import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.loading import load_config

ENVS = "tests.guidance.envs"
REPLAY = {
    "warmup_env_steps": 0,
    "env_steps_per_update": 8,
    "batch_size": 16,
    "replay_capacity": 256,
}


def config(name="ppo", *changes):
    replays = name in ("dqn", "sac", "td3")
    found = load_config(
        {
            "env": {"id": f"{ENVS}:Cue", "kwargs.box": name in ("sac", "td3")},
            "agent": {"name": name, "learning_rate": 0.02, **(REPLAY if replays else {})},
            "network.hidden": [8],
            "collect": {"num_envs": 8, "steps_per_env": 4},
            "stop.iterations": 2,
            "evaluate.episodes": 0,
            "log.every_iterations": 1,
        }
    )
    for each in changes:
        found = load_config(found, each)
    return found


def train(name="ppo", *changes, **options):
    return jaxrl.train(config(name, *changes), progress=False, **options)


def first_policy(settings, member=0):
    trainer = jaxrl.Trainer(settings)
    return trainer.policy(trainer.init(), member)


def cued(*cues, first=True):
    hidden = np.float32(cues)[:, None]
    return {"hidden": hidden, "first": hidden * first}


def command(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, words)])
    return capsys.readouterr().out
