"""What to tell a user who typed a key that does not exist."""

from __future__ import annotations

import typing
from collections.abc import Iterator

from jaxrl.config.agents import AGENTS
from jaxrl.config.schema import Config
from jaxrl.config.section import Section
from jaxrl.config.values import suggestion

# jaxrl's key: the names that RLlib, Stable-Baselines3 and CleanRL use for it.
FOREIGN = {
    "agent.name": "algo algorithm run",
    "agent.learning_rate": "lr lr_schedule anneal_lr",
    "agent.max_grad_norm": "grad_clip",
    "agent.epochs": "num_sgd_iter num_epochs n_epochs update_epochs",
    "agent.minibatch_size": "sgd_minibatch_size batch_size",
    "agent.gae_lambda": "lambda lambda_ lam",
    "agent.clip_range": "clip_param clip_coef clip_eps",
    "agent.clip_value": "clip_vloss clip_range_vf vf_clip_param",
    "agent.entropy_coef": "ent_coef entropy_coeff entropy_coeff_schedule",
    "agent.value_coef": "vf_coef vf_loss_coeff",
    "agent.target_kl": "kl_target",
    "agent.normalize_advantages": "norm_adv normalize_advantage",
    "agent.normalize_observations": "norm_obs observation_filter",
    "agent.normalize_rewards": "norm_reward",
    "agent.initial_log_std": "log_std_init",
    "agent.shuffle": "shuffle_sequences shuffle_batch_per_epoch",
    "agent.sequence_length": "max_seq_len",
    "agent.replay_capacity": "buffer_size replay_buffer_config",
    "agent.warmup_env_steps": "learning_starts num_steps_sampled_before_learning_starts",
    "agent.env_steps_per_update": "train_freq train_frequency gradient_steps training_intensity",
    "agent.target_every_env_steps": (
        "target_update_interval target_network_frequency target_network_update_freq"
    ),
    "agent.target_tau": "tau",
    "agent.epsilon": (
        "start_e end_e exploration_fraction exploration_initial_eps exploration_final_eps "
        "exploration_config"
    ),
    "agent.double": "double_q",
    "agent.prioritized": "prioritized_replay",
    "agent.loss": "td_error_loss_fn",
    "collect.num_envs": (
        "num_workers n_envs num_rollout_workers num_env_runners num_envs_per_worker "
        "num_envs_per_env_runner"
    ),
    "collect.steps_per_env": "n_steps num_steps rollout_fragment_length train_batch_size",
    "collect.episodes_per_env": "batch_mode",
    "stop.env_steps": "total_timesteps timesteps_total n_timesteps num_env_steps_sampled_lifetime",
    "stop.iterations": "training_iteration num_iterations",
    "stop.episodes": "episodes_total",
    "stop.mean_return": "episode_reward_mean episode_return_mean reward_threshold",
    "stop.seconds": "time_total_s",
    "env.id": "env_id env_name",
    "env.kwargs": "env_config env_kwargs",
    "env.max_episode_steps": "horizon",
    "network.hidden": "fcnet_hiddens net_arch hiddens",
    "network.activation": "fcnet_activation activation_fn",
    "network.core": "use_lstm",
    "network.core_size": "lstm_cell_size lstm_hidden_size",
    "network.shared": "vf_share_layers",
    "network.torso": "custom_model policy",
    "network": "model policy_kwargs",
    "num_seeds": "num_samples",
    "sweep": "grid_search",
    "evaluate.every_iterations": "evaluation_interval eval_freq",
    "evaluate.episodes": "evaluation_duration n_eval_episodes",
    "checkpoint.every_iterations": "checkpoint_freq checkpoint_frequency",
    "log.tensorboard": "tensorboard_log",
    "log.wandb": "track",
}
_OURS = {name: ours for ours, names in FOREIGN.items() for name in names.split()}


def subsection(annotation: typing.Any) -> type[Section] | None:
    """The section class inside a field's type, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(subsection, typing.get_args(annotation))), None)


def all_keys(agent: str, section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        inner = AGENTS[agent] if prefix + name == "agent" else subsection(field.annotation)
        if inner:
            yield from all_keys(agent, inner, f"{prefix}{name}.")


def unknown_key(key: str, agent: str) -> str:
    agent = agent if agent in AGENTS else "ppo"
    parent, _, name = key.rpartition(".")
    keys = list(all_keys(agent))
    owners = [other for other, section in AGENTS.items() if name in section.model_fields]
    ours = _OURS.get(name.lower().replace("-", "_"))
    if parent == "agent" and owners and ours not in keys:
        return f"{agent} has no such key; it belongs to {' and '.join(owners)}. Remove it"
    elsewhere = [other for other in keys if other.rpartition(".")[2] == name]
    if elsewhere:
        return f"unknown key. Did you mean {' or '.join(elsewhere)}?"
    if ours:
        return f"unknown key. jaxrl calls this {ours} (docs/migrating.md gives the units)"
    siblings = [other for other in keys if other.rpartition(".")[0] == parent]
    names = [other.rpartition(".")[2] for other in siblings]
    return "unknown key." + (suggestion(name, names) or f" The keys here are {', '.join(names)}")
