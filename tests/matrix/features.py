"""Every feature that a config can turn on, with its keys and what it can be combined with.

A new config key must join a feature here, or `test_matrix.py` fails.
"""

from tests.matrix.pairs import Feature, with_options

TASKS, IN_JAX = "tests.matrix.tasks", "tests.matrix.jax_tasks"
DECAY = {"unit": "fraction", "linear": {0: 0.01, 1: 0.001}}
EPOCHS = {"epochs": 2, "num_minibatches": 2}
REPLAY = {
    "replay_capacity": 14,
    "batch_size": 12,
    "warmup_env_steps": 4,
    "env_steps_per_update": 3,
    "target_every_env_steps": 5,
    "target_tau": 0.5,
}
RESIDUAL = {"blocks": 1, "width": 3, "critic_width": 4, "norm": "batch", "dropout": 0.1}
CRITICS = {"critic_learning_rate": 0.02, "num_critics": 2, "actor_every_updates": 3}

# Sets of features, of which a case must have one if a `Feature` needs the set.
GAMES, ALONE = "jaxmarl|turns", "gymnax|brax|python|vector"
JAX, BOXES, CHOICES = "gymnax|brax|jaxmarl", "box|dict actions", "discrete|multi-discrete"
IN_EPOCHS, WITH_REPLAY, WITH_CRITIC = "ppo|pqn|own agent", "dqn|sac|td3", "ppo|sac|td3"
CORES, IMAGES = "gru|lstm|own cell", "image|dict"


def agent(name, needs, **keys):
    return Feature({"agent": {"name": name, **keys}}, needs)


# A case has one feature of each of these kinds.
KINDS = [
    {
        "gymnax": Feature({"env.id": f"{IN_JAX}:Gymnax"}),
        "brax": Feature({"env.id": f"{IN_JAX}:Brax", "env.kwargs.action": "unit box"}, "box"),
        "python": Feature({"env.id": f"{TASKS}:Python"}),
        "vector": Feature({"env.id": f"{TASKS}:vector"}),
        "jaxmarl": Feature({"env.id": f"{IN_JAX}:JaxMarl"}),
        "turns": Feature({"env.id": "tests.matrix.zoo_tasks:Turns", "evaluate.opponent": "self"}),
    },
    {
        "flat": Feature({"env.kwargs.obs": "flat"}),
        "image": Feature({"env.kwargs.obs": "image", "network.scale_images": True}),
        "dict": Feature({"env.kwargs.obs": "dict"}),
        "masked": Feature(
            {"env.kwargs.obs": "masked", "env.use_action_mask": True}, f"{CHOICES}|dict actions"
        ),
    },
    {
        name: Feature({"env.kwargs.action": name})
        for name in ("discrete", "multi-discrete", "box", "dict actions")
    },
    {
        "ppo": agent(
            "ppo",
            "",
            **EPOCHS,
            **{"gae_lambda": 0.8, "clip_range": 0.3, "clip_value": False, "entropy_coef": 0.02},
            **{"value_coef": 0.4, "normalize_advantages": True},
        ),
        "dqn": agent("dqn", CHOICES, **REPLAY, epsilon=0.3, double=True, loss="huber"),
        "pqn": agent("pqn", CHOICES, **EPOCHS, q_lambda=0.5),
        "sac": agent(
            "sac",
            "box",
            **REPLAY,
            **CRITICS,
            target_entropy=-2,
            random_warmup=True,
            initial_entropy_coef=0.5,
        ),
        "td3": agent(
            "td3",
            "box",
            **REPLAY,
            **CRITICS,
            **{"exploration_noise": 0.2, "target_noise": 0.1, "target_noise_clip": 0.3},
        ),
        "own agent": agent("tests.extend.agents:Reinforce", CHOICES, **EPOCHS),
    },
    {
        "no core": Feature({}),
        "gru": Feature({"network": {"core": "gru", "core_size": 4}, "agent.sequence_length": 3}),
        "lstm": Feature({"network": {"core": "lstm", "core_size": 3}, "agent.sequence_length": 3}),
        "own cell": Feature(
            {
                "network": {
                    "core": f"{IN_JAX}:Cell",
                    "core_size": 3,
                    "core_kwargs": {"start": 0.5},
                },
                "agent.sequence_length": 2,
            }
        ),
    },
    {
        "mlp": Feature({"network.torso": "mlp"}),
        "cnn": Feature(
            {
                "network": {"torso": "cnn", "channels": [2], "kernel_sizes": [2], "strides": [2]},
                "network.image_layout": "auto",
            },
            IMAGES,
        ),
        "own torso": Feature({"network": {"torso": f"{IN_JAX}:Torso", "kwargs": {"width": 5}}}),
        "residual": Feature({"network": {"torso": "residual", "kwargs": RESIDUAL}}),
    },
]

# It has any number of these.
OPTIONS = {
    "env params": Feature(
        {"env.params.pay": {"unit": "iterations", "step": {0: 3, 1: 1}}}, "gymnax"
    ),
    "random params": Feature(
        {"env.randomize.start": {"uniform": [0, 1]}, "evaluate.env.randomize": False}, "gymnax"
    ),
    "random physics": Feature(
        {"env.randomize": "tests.envs.brax_envs:draw_pay", "evaluate.env.randomize": False}, "brax"
    ),
    "action repeat": Feature({"env.action_repeat": 2}, "gymnax|brax|python"),
    "time limit": Feature({"env.max_episode_steps": 2, "env.time_limit_is_terminal": False}),
    "wrapper": Feature({"env.wrappers": [{"id": f"{TASKS}:scaled", "kwargs": {"factor": 2}}]}),
    "frame stack": Feature({"env.frame_stack": 2}, ALONE),
    "logged info": Feature({"env.log_info": ["x"], "log.tensorboard": True}),
    "workers": Feature({"env.workers": 1}, "python|turns"),
    "optimiser": Feature({"agent.optimizer": {"id": "adamw", "kwargs": {"weight_decay": 0.1}}}),
    "Adam's epsilon": Feature({"agent.adam_epsilon": 1e-6}, "", "optimiser"),
    "extra loss": Feature({"agent.extra_loss": f"{IN_JAX}:penalty"}),
    "normalised observations": Feature({"agent.normalize_observations": True}),
    "normalised rewards": Feature({"agent.normalize_rewards": True}),
    "held noise": Feature({"agent.hold_noise_steps": 3}, WITH_REPLAY),
    "ordered minibatches": Feature({"agent": {"minibatch_size": 6, "shuffle": False}}, IN_EPOCHS),
    "varying epochs": Feature(
        {"agent.epochs": {"unit": "iterations", "step": {0: 1, 3: 2}}}, IN_EPOCHS
    ),
    "limits on the KL": Feature({"agent": {"target_kl": 1e-3, "adaptive_kl": 1e-3}}, "ppo"),
    "squashed policy": Feature(
        {"agent": {"squash": True, "state_dependent_std": True, "initial_log_std": -0.5}},
        f"ppo, {BOXES}",
    ),
    "n-step": Feature({"agent": {"n_step": 2, "replay_episodes": 14}}, WITH_REPLAY),
    "priorities": Feature(
        {"agent": {"prioritized": True, "priority_alpha": 0.5, "priority_beta": 0.6}}, WITH_REPLAY
    ),
    "burn-in": Feature({"agent.burn_in": 1}, f"{WITH_REPLAY}, {CORES}"),
    "dueling": Feature({"agent.dueling": True}, "dqn"),
    "atoms": Feature(
        {"agent": {"distribution": "categorical", "num_atoms": 5, "value_range": [-40, 0]}},
        WITH_REPLAY,
    ),
    "quantiles": Feature(
        {"agent": {"distribution": "quantile", "num_atoms": 3}}, WITH_REPLAY, "atoms"
    ),
    "layer norm": Feature({"network": {"layer_norm": True, "activation": "relu"}}),
    "bfloat16": Feature({"network.dtype": "bfloat16"}),
    "layers in the heads": Feature({"network.head_hidden": [3]}),
    "shared torso": Feature({"network.shared": True}, "ppo"),
    "privileged critic": Feature(
        {
            "network.actor_inputs": ["image"],
            "network": {"critic_inputs": ["image", "state"], "critic_hidden": [3]},
        },
        f"{WITH_CRITIC}, dict",
        "shared torso",
    ),
    "whole episodes": Feature(
        {"collect.episodes_per_env": 1, "env.max_episode_steps": 2},
        f"{IN_EPOCHS}, gymnax|brax|python|{GAMES}",
    ),
    "short last iteration": Feature(
        {"stop.env_steps": 30, "schedule_budget.env_steps": 40}, "", "whole episodes"
    ),
    "other stops": Feature(
        {
            "stop": {"episodes": 999, "mean_return": 1, "seconds": 999},
            "schedule_budget.iterations": 6,
        }
    ),
    "sweep": Feature({"sweep": {"agent.gamma": [0.5, 0.8]}}),
    "batches": Feature({"runtime.members_per_batch": 1}, "", "pbt"),
    "pbt": Feature(
        {
            "pbt": {"every_iterations": 1, "fraction": 0.5, "perturb": 0.2},
            "pbt.space": {"agent.max_grad_norm": {"low": 0.1, "high": 0.9}},
        },
        IN_EPOCHS,
    ),
    "callback": Feature({"callbacks": [f"{IN_JAX}:look_at_the_policy"]}),
    "periodic evaluation": Feature(
        {"evaluate.every_iterations": 1, "checkpoint.every_seconds": 99}
    ),
    "sampled evaluation": Feature({"evaluate.greedy": False}),
    "test env": Feature({"evaluate.test_env": {"kwargs": {"noise": 0.0}}}),
    "W&B": Feature({"log.wandb": {"mode": "disabled", "project": "matrix", "entity": "jaxrl"}}),
    "env shards": Feature({"runtime": {"env_shards": 2, "devices": 2}}, JAX),
    # The test fills in the teacher's rule and writes the dataset, since those depend on the spaces.
    "teacher": Feature({"teacher": {"weight": 0.5, "own_weight": 0.8, "acts": 0.4}}),
    "pretraining": Feature(
        {
            "demonstrations": {
                "pretrain_gradient_steps": 2,
                "pretrain_learning_rate": 0.01,
                "pretrain_batch_size": 6,
            }
        },
        ALONE,
    ),
    "cloning": Feature({"demonstrations.weight": DECAY}, ALONE),
    "replayed demonstrations": Feature(
        {"demonstrations.replay_share": 0.5}, f"{WITH_REPLAY}, {ALONE}"
    ),
    "critic warm-up": Feature({"agent.critic_warmup_env_steps": 20}, WITH_CRITIC),
    "curriculum": Feature(
        {
            "curriculum": {"metric": "reward_size", "above": 0.1, "every_iterations": 3},
            "env.params.pay": {"unit": "level", "linear": {0: 3, 2: 1}},
        },
        f"{ALONE}|turns",
    ),
    "baselines": Feature({"evaluate.baselines.chance": "random"}),
    "teams": Feature({"players": {"teams": {"red": ["a"]}, "identify": False}}, GAMES),
    "central critic": Feature(
        {"network.critic_inputs": ["world_state"]},
        f"{GAMES}, {WITH_CRITIC}",
        "shared torso|privileged critic",
    ),
    "summed values": Feature({"agent.mix": "sum"}, "jaxmarl, pqn"),
    "earlier versions": Feature(
        {"self_play": {"past_share": 0.6, "keep": 2, "every_iterations": 1}}, GAMES
    ),
    # The test fills in the opponent's rule too. On either side, the learner plays the same task.
    "opponent": Feature({"evaluate.opponent": "random", "evaluate.every_iterations": 2}, GAMES),
    "kernels": Feature(
        {"runtime.kernels": "on"},
        f"mlp, ppo|dqn|pqn|own agent, no core|gru|lstm, {ALONE}",
        "bfloat16|privileged critic|teacher|cloning|replayed demonstrations",
    ),
}
COMMON = {
    "env.kwargs.noise": 0.5,
    "agent": {"learning_rate": DECAY, "gamma": 0.9, "max_grad_norm": 0.7},
    "agent.reward_scale": 0.5,
    "network.hidden": [6],
    "collect": {"num_envs": 2, "steps_per_env": 4},
    "stop.iterations": 4,
    "seed": 3,
    "num_seeds": 2,
    "evaluate": {"episodes": 2, "env.kwargs.noise": 0.0},
    "log.every_iterations": 1,
    "checkpoint": {"keep": 1, "every_iterations": 3},
    "runtime.compile_cache": True,
}
FEATURES = {name: each for kind in (*KINDS[1:], KINDS[0], OPTIONS) for name, each in kind.items()}
# Between them, these have every possible pair. `test_matrix.py` names any that a new feature lacks.
BASES = [
    "gymnax, dict, discrete, ppo, own cell, cnn",
    "gymnax, dict, multi-discrete, ppo, lstm, cnn",
    "gymnax, dict, dict actions, ppo, no core, cnn",
    "brax, flat, box, ppo, lstm, mlp",
    "python, image, box, ppo, gru, residual",
    "python, image, dict actions, ppo, gru, mlp",
    "vector, flat, dict actions, ppo, lstm, own torso",
    "jaxmarl, flat, discrete, ppo, lstm, mlp",
    "jaxmarl, flat, multi-discrete, ppo, no core, own torso",
    "jaxmarl, dict, dict actions, ppo, own cell, mlp",
    "turns, flat, dict actions, ppo, gru, residual",
    "turns, masked, discrete, ppo, own cell, mlp",
    "turns, masked, multi-discrete, ppo, own cell, own torso",
    "turns, masked, dict actions, ppo, no core, mlp",
    "gymnax, flat, multi-discrete, dqn, lstm, own torso",
    "gymnax, masked, discrete, dqn, own cell, mlp",
    "python, image, discrete, dqn, own cell, residual",
    "python, masked, discrete, dqn, gru, mlp",
    "vector, masked, discrete, dqn, no core, mlp",
    "jaxmarl, dict, multi-discrete, dqn, gru, own torso",
    "turns, image, discrete, dqn, own cell, cnn",
    "gymnax, flat, multi-discrete, pqn, no core, mlp",
    "python, flat, discrete, pqn, lstm, mlp",
    "python, masked, multi-discrete, pqn, lstm, own torso",
    "vector, dict, discrete, pqn, gru, mlp",
    "jaxmarl, flat, multi-discrete, pqn, own cell, mlp",
    "jaxmarl, image, multi-discrete, pqn, no core, cnn",
    "jaxmarl, dict, discrete, pqn, gru, cnn",
    "jaxmarl, masked, discrete, pqn, lstm, own torso",
    "jaxmarl, masked, multi-discrete, pqn, no core, residual",
    "turns, flat, discrete, pqn, gru, mlp",
    "gymnax, flat, box, sac, lstm, mlp",
    "gymnax, dict, box, sac, lstm, residual",
    "brax, dict, box, sac, no core, cnn",
    "brax, dict, box, sac, gru, cnn",
    "python, image, box, sac, gru, cnn",
    "vector, dict, box, sac, own cell, own torso",
    "jaxmarl, dict, box, sac, lstm, cnn",
    "turns, image, box, sac, lstm, cnn",
    "gymnax, image, box, td3, own cell, mlp",
    "brax, flat, box, td3, own cell, residual",
    "brax, image, box, td3, own cell, own torso",
    "python, dict, box, td3, no core, own torso",
    "vector, flat, box, td3, no core, mlp",
    "jaxmarl, dict, box, td3, gru, cnn",
    "turns, dict, box, td3, lstm, own torso",
    "gymnax, dict, multi-discrete, own agent, gru, mlp",
    "python, flat, multi-discrete, own agent, own cell, own torso",
    "vector, image, discrete, own agent, lstm, residual",
    "vector, image, multi-discrete, own agent, lstm, cnn",
    "jaxmarl, masked, multi-discrete, own agent, no core, own torso",
    "turns, masked, discrete, own agent, no core, own torso",
]
CASES = with_options([{*base.split(", ")} for base in BASES], OPTIONS)
