"""What to tell a user who typed a key that does not exist."""

from __future__ import annotations

import re
import typing
from collections.abc import Iterator

from jaxrl.config.agents import AgentConfig
from jaxrl.config.definitions import built_in_sections
from jaxrl.config.layers import OTHER_ENVS
from jaxrl.config.schema import Config
from jaxrl.config.section import Section
from jaxrl.config.values import suggestion

# jaxrl's key: the names that RLlib, Stable-Baselines3, CleanRL, Brax and RSL-RL use for it. A name
# that stands twice means the first key that the agent has, by preference in the same section.
FOREIGN = {
    "agent.name": "algo algorithm run",
    "agent.learning_rate": "lr lr_schedule anneal_lr policy_lr actor_lr",
    "agent.gamma": "discounting discount",
    "env.frame_stack": "n_stack stack_size stack_num framestack",
    "agent.reward_scale": "reward_scaling",
    "agent.max_grad_norm": "grad_clip",
    "agent.epochs": (
        "num_sgd_iter num_epochs n_epochs update_epochs num_updates_per_batch num_learning_epochs"
    ),
    "agent.num_minibatches": "num_mini_batches",
    "agent.minibatch_size": "sgd_minibatch_size batch_size",
    "agent.batch_size": "train_batch_size train_batch_size_per_learner minibatch_size",
    "agent.gae_lambda": "lambda lambda_ lam",
    "agent.q_lambda": "lambda lambda_ lam",
    "agent.clip_range": "clip_param clip_coef clip_eps clipping_epsilon",
    "agent.clip_value": "clip_vloss use_clipped_value_loss",
    "agent.entropy_coef": "ent_coef entropy_coeff entropy_coeff_schedule entropy_cost autotune",
    "agent.value_coef": "vf_coef vf_loss_coeff vf_loss_coefficient value_loss_coef",
    "agent.normalize_advantages": "norm_adv normalize_advantage normalize_advantage_per_mini_batch",
    "agent.normalize_observations": (
        "norm_obs observation_filter empirical_normalization actor_obs_normalization "
        "critic_obs_normalization"
    ),
    "agent.normalize_rewards": "norm_reward",
    "agent.initial_log_std": "log_std_init init_noise_std",
    "agent.squash": "distribution_type",
    "agent.adaptive_kl": "desired_kl learning_rate_schedule schedule",
    "agent.shuffle": "shuffle_sequences shuffle_batch_per_epoch",
    "agent.sequence_length": "max_seq_len",
    "agent.replay_capacity": "buffer_size replay_buffer_config max_replay_size",
    "agent.warmup_env_steps": (
        "learning_starts num_steps_sampled_before_learning_starts min_replay_size"
    ),
    "agent.env_steps_per_update": (
        "train_freq train_frequency gradient_steps training_intensity grad_updates_per_step"
    ),
    "agent.n_step": "n_steps",
    "agent.target_every_env_steps": (
        "target_update_interval target_network_frequency target_network_update_freq"
    ),
    "agent.target_tau": "tau",
    "agent.critic_learning_rate": "q_lr critic_lr",
    "agent.num_critics": "n_critics",
    "agent.actor_every_updates": "policy_delay policy_frequency policy_freq",
    "agent.target_noise": "policy_noise target_policy_noise",
    "agent.target_noise_clip": "noise_clip",
    "agent.exploration_noise": "action_noise noise_std noise_type",
    "agent.num_atoms": "n_atoms n_quantiles",
    "agent.value_range": "v_min v_max",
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
    "collect.steps_per_env": (
        "n_steps num_steps rollout_fragment_length unroll_length num_steps_per_env"
    ),
    "collect.episodes_per_env": "batch_mode",
    "stop.env_steps": (
        "total_timesteps timesteps_total n_timesteps num_timesteps num_env_steps_sampled_lifetime"
    ),
    "stop.iterations": "training_iteration num_iterations max_iterations",
    "stop.episodes": "episodes_total",
    "stop.mean_return": "episode_reward_mean episode_return_mean reward_threshold",
    "stop.seconds": "time_total_s",
    "env.id": "env_id env_name",
    "env.kwargs": "env_config env_kwargs config_overrides",
    "env.randomize": "randomization_fn domain_randomization",
    "env.action_repeat": "frame_skip decimation",
    "env.max_episode_steps": "horizon episode_length",
    "network.hidden": (
        "fcnet_hiddens net_arch hiddens policy_hidden_layer_sizes hidden_layer_sizes "
        "actor_hidden_dims"
    ),
    "network.critic_hidden": "value_hidden_layer_sizes critic_hidden_dims",
    "network.actor_inputs": "policy_obs_key obs_groups",
    "network.critic_inputs": "value_obs_key",
    "network.layer_norm": "q_network_layer_norm policy_network_layer_norm",
    "network.activation": "fcnet_activation activation_fn",
    "network.core": "use_lstm rnn_type",
    "network.core_size": "lstm_cell_size lstm_hidden_size rnn_hidden_dim",
    "network.shared": "vf_share_layers",
    "network.torso": "custom_model policy",
    "network": "model policy_kwargs network_factory",
    "num_seeds": "num_samples",
    "sweep": "grid_search",
    "evaluate.every_iterations": "evaluation_interval eval_freq num_evals",
    "evaluate.episodes": "evaluation_duration n_eval_episodes num_eval_envs",
    "evaluate.env": "eval_env",
    "evaluate.greedy": "deterministic_eval",
    "init_from": "restore_checkpoint_path load_run",
    "checkpoint.every_iterations": "checkpoint_freq checkpoint_frequency save_interval",
    "log.tensorboard": "tensorboard_log",
    "log.wandb": "track",
}
# Names with no counterpart, for which the key with the closest spelling would mislead.
_DIFFERENT = {
    "train_batch_size train_batch_size_per_learner": (
        "An iteration trains on collect.num_envs times collect.steps_per_env env steps. Set those"
    ),
    "vf_clip_param": (
        "RLlib caps the squared value error with it, which jaxrl does not do (agent.clip_value "
        "limits the change of the value). Remove it"
    ),
    "clip_range_vf clipping_epsilon_value": (
        "With agent.clip_value, the value's change is clipped to agent.clip_range"
    ),
    "num_resets_per_eval full_reset": "Every episode has a new random start. Remove it",
    "bootstrap_on_timeout": "jaxrl bootstraps at every time limit. Remove it",
    "kl_target kl_coeff use_kl_loss": (
        "jaxrl has no KL penalty. PPO's agent.target_kl ends an iteration's epochs early instead"
    ),
    "clip_rewards clip_reward reward_clip": (
        "Clip rewards with a wrapper in env.wrappers, or scale them with agent.reward_scale"
    ),
    "clip_actions clip_action normalize_actions": (
        "Actions are always kept within the bounds of a Box. Remove it"
    ),
    "normalize": (
        "Set agent.normalize_observations to true for RL Zoo's norm_obs, and PPO's "
        "agent.normalize_rewards for its norm_reward. `normalize: true` means both"
    ),
    "use_sde sde_sample_freq use_sde_at_warmup": "jaxrl draws new noise at every step. Remove it",
    "clip_obs": "agent.normalize_observations clips observations to ±10 deviations",
    "use_gae": "PPO always uses it. agent.gae_lambda 1 gives plain returns",
    "num_gpus num_gpus_per_learner device cuda": (
        "jaxrl uses the devices that JAX sees, up to runtime.devices"
    ),
}
# Names that count on another clock than their counterpart.
_CONVERSIONS = {
    "train_freq gradient_steps": (
        "Set it to train_freq * n_envs / gradient_steps, which is 1 for `gradient_steps: -1`, and "
        "collect.steps_per_env to train_freq"
    ),
    "target_update_interval": (
        "For DQN, set it to this or to train_freq * n_envs, whichever is larger. For SAC, "
        "multiply this by agent.env_steps_per_update"
    ),
}


def foreign_value(key: str, value: typing.Any) -> str | None:
    """Say how jaxrl writes a value in RL Zoo's notation, or return None for any other."""
    found = re.fullmatch(r"(lin|auto)_([\d.e+-]+)", value) if isinstance(value, str) else None
    if found and found[1] == "lin":
        return f"For {value}, write {{unit: fraction, linear: {{0: {found[2]}, 1: 0}}}}"
    if found:
        return f"For {value}, write auto, which starts at 1, or {found[2]} for a fixed value"
    if key == "agent.env_steps_per_update" and isinstance(value, int) and value == -1:
        return "For `gradient_steps: -1`, write 1"
    return None


def _advice(table: dict[str, str], word: str) -> str | None:
    return next((text for names, text in table.items() if word in names.split()), None)


def subsection(annotation: typing.Any) -> type[Section] | None:
    """The section class inside a field's type, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(subsection, typing.get_args(annotation))), None)


def all_keys(
    agent: type[AgentConfig], section: type[Section] = Config, prefix: str = ""
) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        inner = agent if prefix + name == "agent" else subsection(field.annotation)
        if inner:
            yield from all_keys(agent, inner, f"{prefix}{name}.")


def unknown_key(key: str, section: type[AgentConfig]) -> str:
    """The message for a dotted key that a config with this `agent` section does not have."""
    built_in = built_in_sections()
    agent = next((k for k in built_in if built_in[k] is section), section.definition.__name__)
    path = tuple(key.split("."))
    if path[:2] in OTHER_ENVS and path[2:]:
        return unknown_key(".".join(("env", *path[2:])), section)
    parent, _, name = key.rpartition(".")
    if path[:2] == ("evaluate", "baselines"):
        return "unknown key. A run takes run, member and best, and a baseline's name has no dot"
    keys = list(all_keys(section))
    owners = [other for other, each in built_in.items() if name in each.model_fields]
    word = name.lower().replace("-", "_")
    named = [ours for ours, names in FOREIGN.items() if word in names.split()]
    named.sort(key=lambda other: not other.startswith(f"{parent}."))
    ours = next((other for other in named if other in keys), None)
    if parent == "agent" and owners and not ours:
        return f"{agent} has no such key; it belongs to {' and '.join(owners)}. Remove it"
    elsewhere = [other for other in keys if other.rpartition(".")[2] == name]
    if elsewhere:
        return f"unknown key. Did you mean {' or '.join(elsewhere)}?"
    if ours and (conversion := _advice(_CONVERSIONS, word)):
        return f"unknown key. jaxrl calls this {ours}. {conversion} (see docs/migrating.md)"
    if ours:
        return f"unknown key. jaxrl calls this {ours} (docs/migrating.md gives the units)"
    if advice := _advice(_DIFFERENT, word):
        return f"unknown key. {advice}"
    if named:
        return f"unknown key. jaxrl calls this {named[0]}, which {agent} does not have. Remove it"
    siblings = [other for other in keys if other.rpartition(".")[0] == parent]
    names = [other.rpartition(".")[2] for other in siblings]
    return "unknown key." + (suggestion(name, names) or f" The keys here are {', '.join(names)}")
