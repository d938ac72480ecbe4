"""The speed workloads, as jaxrl configs. The peer's settings are derived from the same configs."""

CARTPOLE = {"env": {"id": "CartPole-v1"}, "agent": {"name": "ppo"}}
WIDE = {**CARTPOLE, "agent.num_minibatches": 8, "collect": {"num_envs": 4096, "steps_per_env": 32}}
PENDULUM = {
    "env": {"id": "Pendulum-v1"},
    "agent": {
        "name": "ppo",
        "num_minibatches": 16,
        "gamma": 0.95,
        "normalize_observations": True,
        "normalize_rewards": True,
        "learning_rate": {"unit": "fraction", "linear": {0: 2e-3, 1: 0}},
    },
    "collect": {"num_envs": 16},
}
ACROBOT = {
    "env": {"id": "Acrobot-v1"},
    "agent": {
        "name": "ppo",
        "num_minibatches": 8,
        "normalize_observations": True,
        "learning_rate": {"unit": "fraction", "linear": {0: 2e-3, 1: 0}},
    },
    "network": {"activation": "relu"},
    "collect": {"num_envs": 16},
}
BREAKOUT = {
    "env": {"id": "Breakout-MinAtar"},
    "agent": {
        "name": "ppo",
        "num_minibatches": 8,
        "learning_rate": {"unit": "fraction", "linear": {0: 5e-3, 1: 0}},
    },
    "network": {"activation": "relu"},
    "collect": {"num_envs": 64},
}
RECURRENT = {
    **CARTPOLE,
    "agent.sequence_length": 128,
    "network": {"hidden": [128], "core": "gru", "core_size": 128, "head_hidden": [128]},
}
DQN = {
    "env": {"id": "CartPole-v1"},
    "agent": {"name": "dqn"},
    "network": {"hidden": [64, 64]},
    "collect": {"num_envs": 10},
}
SAC = {
    "env": {"id": "Pendulum-v1"},
    "agent": {
        "name": "sac",
        "learning_rate": 1e-3,
        "actor_every_updates": 1,
        "warmup_env_steps": 100,
        "replay_capacity": 100_000,
    },
    "network": {"hidden": [64, 64]},
}

# name: the config, then (members, env steps) on an accelerator and on a CPU.
WORKLOADS = {
    "cartpole-1": (CARTPOLE, (1, 499_712), (1, 499_712)),
    "cartpole-many": (CARTPOLE, (2048, 499_712), (32, 153_600)),
    "pendulum-many": (PENDULUM, (1024, 499_712), (8, 102_400)),
    "acrobot-1": (ACROBOT, (1, 499_712), (1, 499_712)),
    "acrobot-many": (ACROBOT, (1024, 499_712), (8, 102_400)),
    "wide": (WIDE, (1, 13_107_200), (1, 1_310_720)),
    "breakout-1": (BREAKOUT, (1, 9_994_240), (1, 491_520)),
    "breakout-many": (BREAKOUT, (64, 9_994_240), (4, 163_840)),
    "recurrent-1": (RECURRENT, (1, 499_712), (1, 51_200)),
    "recurrent-many": (RECURRENT, (256, 499_712), (8, 15_360)),
    "dqn-1": (DQN, (1, 500_000), (1, 200_000)),
    "dqn-many": (DQN, (1024, 500_000), (16, 50_000)),
    "dqn-wide-many": ({**DQN, "network": {"hidden": [256, 256]}}, (256, 500_000), (4, 30_000)),
    "sac-1": (SAC, (1, 100_000), (1, 10_000)),
    "sac-many": (SAC, (256, 100_000), (8, 5000)),
}


def workload(name, accelerator, scale=1.0):
    """The config, with a whole number of iterations so that both sides take the same steps."""
    from jaxrl.config.loading import load_config

    source, *sizes = WORKLOADS[name]
    members, steps = sizes[0 if accelerator else 1]
    each = load_config(source, {"stop.iterations": 1}).steps_per_iteration
    budget = max(1, round(steps * scale / each)) * each
    return load_config(source, {"num_seeds": members, "stop.env_steps": budget})
