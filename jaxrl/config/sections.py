"""The keys of the config's general sections, with their defaults and meanings."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from jaxrl.config.fields import (
    ONE_OR_MORE,
    Flag,
    Kwargs,
    Name,
    OptionalCount,
    OptionalFlag,
    OptionalText,
    OptionalWidths,
    Seconds,
    Widths,
    built_in_or_name,
    short_form,
    to_domain,
    to_flag_or_auto,
    to_param,
    to_text,
    to_wandb,
)
from jaxrl.config.guidance import to_policy
from jaxrl.config.players import AUTO, to_opponent
from jaxrl.config.randomization import to_randomization
from jaxrl.config.section import Conflict, Section
from jaxrl.config.values import (
    EMPTY_IF_NULL,
    MAX_COUNT,
    NONE_IF_NULL,
    NumberLimits,
    Range,
    choice,
    count,
    is_null,
    listed,
    reads,
    suggestion,
    to_choice,
    to_range,
)

TORSOS, CORES = ("mlp", "cnn", "impala", "residual"), ("none", "gru", "lstm")
ACTIVATIONS = ("tanh", "relu", "gelu", "silu", "elu")


class WrapperConfig(Section):
    id: Name
    """The wrapper, named like an env. It is called with the env and `kwargs`."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to the wrapper."""


class EnvConfig(Section):
    id: Name
    """A gymnax id, `gymnasium:ID`, `gymnasium:module:ID`, `atari:NAME`, `playground:NAME`,
    `brax:NAME`, `craftax:NAME`, `jumanji:NAME`, `navix:NAME`, `jaxmarl:NAME`, `pgx:NAME`,
    `pettingzoo:NAME`, `package.module:Name` or `path/file.py:Name`."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to the env's constructor."""
    params: Annotated[dict[str, Annotated[Any, reads(to_param)]], EMPTY_IF_NULL] = Field(
        default_factory=dict
    )
    """Fields of a gymnax env's `EnvParams`, or attributes of a Python, Brax or Playground env.
    Numbers are traced, and take schedules."""
    randomize: Annotated[Any, reads(to_randomization)] = None
    """Fields of `EnvParams` that each env draws at every reset, each `{uniform: [low, high]}`,
    `{log_uniform: [low, high]}` or `{choice: [...]}`. For Brax and Playground: true for the task's
    own randomiser, or a function, named like an env."""
    action_repeat: Annotated[int, count(1, 10_000)] = 1
    """How many times each action is repeated. Rewards are summed, and an env step is one
    decision."""
    max_episode_steps: OptionalCount = None
    """A time limit, where the env has none or another is wanted. It bounds evaluation too."""
    time_limit_is_terminal: Flag = False
    """Treat the time limit as the task's true end: do not bootstrap through it."""
    wrappers: Annotated[tuple[Annotated[WrapperConfig, short_form("id")], ...], ONE_OR_MORE] = ()
    """Wrappers, innermost first: each a name, or `{id: name, kwargs: {...}}`."""
    frame_stack: Annotated[int, count(1, 256)] = 1
    """Observe this many of the latest frames, along a new first axis. Replay holds each once.
    Atari defaults to 4."""
    log_info: Annotated[tuple[str, ...], listed(to_text)] = ()
    """Keys of the env's `info` to log."""
    use_action_mask: Flag = True
    """Obey the env's invalid-action mask, if it has one."""
    workers: Annotated[int, count(0, 1024)] = 0
    """Worker processes that step Python envs; 0 steps them in the training process."""

    @model_validator(mode="after")
    def _consistent(self) -> EnvConfig:
        for name in self.randomize if isinstance(self.randomize, dict) else ():
            if name in self.params:
                raise Conflict(f"randomize.{name}", "env.params sets this too. Remove one of them")
        if (self.max_episode_steps or 1) * self.action_repeat >= 2**31:
            raise Conflict("action_repeat", "times max_episode_steps, this is above 2^31. Lower it")
        return self


Entries = Annotated[tuple[str, ...] | None, listed(to_text, optional=True)]


class ResidualConfig(Section):
    """The `network.kwargs` of the `residual` torso."""

    blocks: Annotated[int, count(0, 1000)] = 2
    width: Annotated[int, count(1, 2**16)] = 128
    critic_width: Annotated[int | None, count(1, 2**16, optional=True)] = None
    expansion: Annotated[int, count(1, 64)] = 4
    norm: Annotated[str, choice("layer", "rms", "batch")] = "layer"
    dropout: Annotated[float, reads(NumberLimits(0, 0.99))] = 0.0


class NetworkConfig(Section):
    torso: Annotated[Any, built_in_or_name(*TORSOS)] = "mlp"
    """`mlp`, `cnn`, `impala` (a residual CNN), [`residual`](networks.md#the-residual-torso), or
    your Flax module (linen or NNX), named like an env. Atari defaults to `cnn`, with
    `hidden: [512]`."""
    kwargs: Kwargs = Field(default_factory=dict)
    """Passed to your torso, or to `residual`."""
    hidden: Widths = (64, 64)
    """Dense layers before the core. DQN and PQN default to [120, 84], `cnn` to [128], `impala` to
    [256], and `residual` and your own module to none."""
    activation: Annotated[str, choice(*ACTIVATIONS)] = "tanh"
    """`tanh`, `relu`, `gelu`, `silu` (or `swish`) or `elu`. DQN, PQN, a CNN and `residual`
    default to `relu`."""
    layer_norm: Flag = False
    """Normalise each hidden layer before its activation. PQN defaults to true."""
    channels: OptionalWidths = None
    """A CNN's filters per layer. null: [16], or [32, 64, 64] for images of 36 pixels or more.
    For `impala`, the filters of each stage; null: [16, 32, 32]."""
    kernel_sizes: OptionalWidths = None
    """A CNN's filter sizes. null: [8, 4, 3] with the default large network, otherwise 3."""
    strides: OptionalWidths = None
    """A CNN's strides. null: [4, 2, 1] with the default large network, otherwise 1."""
    image_layout: Annotated[str, choice("auto", "hwc", "chw", "stacked_hwc")] = "auto"
    """The axes of an image: `hwc` (height, width, channels), `chw`, or `stacked_hwc` (frames,
    height, width, channels). `auto` goes by the shape, and `jaxrl explain` prints its choice."""
    scale_images: Annotated[bool | Literal["auto"], reads(to_flag_or_auto)] = "auto"
    """`auto`, true or false: whether `uint8` observations are divided by 255."""
    core: Annotated[Any, built_in_or_name(*CORES)] = "none"
    """`none`, `gru`, `lstm`, or any Flax recurrent cell (linen or NNX), named like an env."""
    core_size: Annotated[int, count(1, 2**16)] = 128
    """The core's units. Your own cell gets this as its argument `features`."""
    core_kwargs: Kwargs = Field(default_factory=dict)
    """Passed to your own cell."""
    head_hidden: Widths = ()
    """Dense layers after the core, in each head."""
    shared: OptionalFlag = None
    """One torso and core for PPO's actor and critic. null: only with a core or a CNN, and none of
    the next three keys."""
    critic_hidden: OptionalWidths = None
    """A critic's dense layers. null: those of `hidden`."""
    actor_inputs: Entries = None
    """The entries of a Dict observation that the policy reads. null: all."""
    critic_inputs: Entries = None
    """The entries of a Dict observation that a critic reads. null: all. With several players,
    `world_state` is the env's global state, and `observation` a player's own."""
    dtype: Annotated[str, choice("float32", "bfloat16")] = "float32"
    """`float32` or `bfloat16`: the products and activations of hidden layers and convolutions.
    Weights, heads and a core stay float32."""

    @property
    def is_asymmetric(self) -> bool:
        """Whether the actor and the critic differ in their layers or their inputs."""
        inputs = {frozenset(names or ()) for names in (self.actor_inputs, self.critic_inputs)}
        return len(inputs) > 1 or self.critic_hidden not in (None, self.hidden)

    @property
    def has_custom_torso(self) -> bool:
        return self.torso not in TORSOS

    @property
    def has_image_torso(self) -> bool:
        return self.torso in ("cnn", "impala")

    @property
    def has_custom_core(self) -> bool:
        return self.core not in CORES

    @model_validator(mode="after")
    def _consistent(self) -> NetworkConfig:
        if self.torso == "residual":
            _check_residual(self.kwargs)
        elif self.kwargs and not self.has_custom_torso:
            cell = ", or move them to network.core_kwargs" * self.has_custom_core
            raise Conflict("kwargs", f"these go to your own module. Name it in network.torso{cell}")
        if self.core_kwargs and not self.has_custom_core:
            raise Conflict("core_kwargs", "these go to your own cell. Name it in network.core")
        if self.shared and self.is_asymmetric:
            raise Conflict("shared", "the actor and the critic differ here. Set this to false")
        for key in ("actor_inputs", "critic_inputs"):
            if getattr(self, key) == ():
                raise Conflict(key, "name at least one entry, or write null for all")
        for key in ("kernel_sizes", "strides"):
            if getattr(self, key) and self.torso == "impala":
                raise Conflict(key, "impala has 3 x 3 filters and pooling. Remove this, or use cnn")
            if getattr(self, key) and len(getattr(self, key)) != len(self.channels or ()):
                raise Conflict(key, "give one for each entry of network.channels")
        return self


def _check_residual(kwargs: dict[str, Any]) -> None:
    try:
        ResidualConfig.model_validate(kwargs)
    except ValidationError as error:
        problem, known = error.errors()[0], ResidualConfig.model_fields
        name = str(problem["loc"][0])
        unknown = f"residual has no such key.{suggestion(name, known)} It has {', '.join(known)}"
        cause = problem["ctx"]["error"] if name in known else unknown
        raise Conflict(f"kwargs.{name}", str(cause)) from None


class CollectConfig(Section):
    either_or = ("steps_per_env", "episodes_per_env")

    num_envs: Annotated[int, count()] = 4
    """Envs per member. DQN defaults to 1."""
    steps_per_env: OptionalCount = 128
    """Steps that each env takes in an iteration. DQN defaults to 1."""
    episodes_per_env: OptionalCount = None
    """Instead: whole episodes that each env plays in an iteration (PPO and PQN)."""


class Budget(Section):
    iterations: Annotated[int | None, count(1, 2**31 - 1, optional=True)] = None
    """Iterations per member."""
    env_steps: Annotated[int | None, count(1, MAX_COUNT, optional=True)] = None
    """Env steps per member, summed over its envs."""


class StopConfig(Budget):
    episodes: Annotated[int | None, count(1, MAX_COUNT, optional=True)] = None
    """Finished episodes per member, checked after each iteration."""
    mean_return: Annotated[float | None, reads(NumberLimits(), optional=True)] = None
    """The mean return of the last 100 training episodes, checked after each iteration. Against an
    `evaluate.opponent` it is the return of each evaluation."""
    seconds: Seconds = None
    """Seconds of training, without compilation. Each compile group has its own clock."""


_WITHOUT_NULLS = BeforeValidator(
    lambda data: (
        {k: x for k, x in data.items() if not is_null(x)} if isinstance(data, dict) else data
    )
)


class EvaluateConfig(Section):
    episodes: Annotated[int, count(0, 10**7)] = 100
    """Episodes per member at the end of the run; 0 turns evaluation off."""
    every_iterations: OptionalCount = None
    """Also evaluate this often."""
    env: Kwargs = Field(default_factory=dict)
    """Keys of `env` that differ in every evaluation and in `jaxrl render`, such as a validation
    split or harder physics. Lists are replaced. The best policy and a search are chosen on it."""
    test_env: Kwargs = Field(default_factory=dict)
    """Keys of `env` that differ in a test, which the final policy plays once, at the end, into
    `test_return`. Nothing is chosen on it."""
    greedy: Flag = True
    """Take the best action. If false, actions are drawn as in training."""
    baselines: Annotated[
        dict[str, Annotated[Any, reads(to_policy)]], _WITHOUT_NULLS, EMPTY_IF_NULL
    ] = Field(default_factory=dict)
    """Policies by name, which play the same episodes as each final policy: a function of one
    observation, named like an env; a run folder or `{run, member, best}`; or `random`. null
    drops one that is inherited."""
    opponent: Annotated[Any, reads(to_opponent)] = AUTO
    """In a game of two sides, who plays the other side: `random`, a run folder or
    `{run, member, best}`, a function of one observation, or `self`. `auto` is `random` if one side
    gains what the other loses, and else `self`."""

    @model_validator(mode="after")
    def _consistent(self) -> EvaluateConfig:
        for key in ("test_env", "baselines"):
            if getattr(self, key) and not self.episodes:
                raise Conflict(key, "evaluate.episodes is 0. Raise that, or set this to null")
        return self


class WandbConfig(Section):
    project: OptionalText = None
    """The project to log to. null: `WANDB_PROJECT`, or else `jaxrl`."""
    entity: OptionalText = None
    """The team or user."""
    mode: Annotated[
        str | None, reads(lambda v: to_choice(v, ("online", "offline", "disabled")), optional=True)
    ] = None
    """`online`, `offline` or `disabled`. null: `WANDB_MODE`, or else W&B's own setting."""


class LogConfig(Section):
    every_iterations: OptionalCount = None
    """Iterations between rows of `metrics.csv`. null: about 100 rows per member."""
    tensorboard: Flag = False
    """Also write TensorBoard events into the run folder."""
    wandb: Annotated[WandbConfig | None, BeforeValidator(to_wandb)] = None
    """Also log to Weights & Biases: true, or the keys below."""


class CheckpointConfig(Section):
    either_or = ("every_seconds", "every_iterations")

    every_seconds: Seconds = 300.0
    """Seconds of training between checkpoints. One is always written at the end."""
    every_iterations: OptionalCount = None
    """Instead: iterations between checkpoints."""
    keep: Annotated[int, count()] = 2
    """How many of the newest to keep."""


class DistributedConfig(Section):
    coordinator: OptionalText = None
    """`host:port` of process 0."""
    num_processes: OptionalCount = None
    """How many processes take part."""
    process_id: Annotated[int | None, count(0, optional=True)] = None
    """This process, from 0."""
    detect: Flag = False
    """Let JAX read the three from SLURM, Open MPI, Kubernetes or a TPU pod's metadata."""
    timeout_seconds: Annotated[int, count(2)] = 100
    """How long a silent process is waited for before the others exit; at the start, three times
    as long."""

    @model_validator(mode="after")
    def _complete(self) -> DistributedConfig:
        for key in ("coordinator", "num_processes", "process_id"):
            if getattr(self, key) is None and not self.detect:
                raise Conflict(key, "set this too, or set runtime.distributed.detect to true")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise Conflict("process_id", f"must be below num_processes ({self.num_processes})")
        if self.coordinator and not self.coordinator.rpartition(":")[2].isdigit():
            raise Conflict("coordinator", "write it as host:port")
        return self


class RuntimeConfig(Section):
    kernels: Annotated[str, choice("auto", "on", "off")] = "auto"
    """`auto`, `on` or `off`: whether [GPU kernels](kernels.md) are used."""
    devices: Annotated[int | None, count(1, 2**16, optional=True)] = None
    """The most devices to use. null: all that are visible; on a CPU, one per core."""
    env_shards: Annotated[int, count()] = 1
    """Devices that share each member's envs, replay and minibatches."""
    members_per_batch: OptionalCount = None
    """The most members to train at once. null: as many as fit in memory."""
    compile_cache: Flag = True
    """Keep compiled programs in `~/.cache/jaxrl`, so that a repeated start neither traces nor
    compiles. Turning JAX's own cache off turns this off too."""
    distributed: Annotated[DistributedConfig | None, NONE_IF_NULL] = None
    """Train across several processes or hosts."""


def _to_searched(value: Any) -> Range | tuple[Any, ...]:
    """A range keeps ends that are written as whole numbers, since that says what a kwarg takes."""
    domain = to_domain(value)
    if isinstance(domain, Range) and isinstance(value, dict):
        ends = value["low"], value["high"]
        if all(isinstance(end, int) for end in ends):
            return Range(int(ends[0]), int(ends[1]), domain.log)
    return domain


class TuneConfig(Section):
    space: dict[str, Annotated[Any, reads(_to_searched)]] = Field(min_length=1)
    """Dotted key to a range `{low, high, log}` or a list of choices."""
    trials: Annotated[int, count(1, 100_000)] = 48
    """Trials in the whole study."""
    trials_per_round: Annotated[int, count(1, 10_000)] = 16
    """Trials that are asked for, and trained as one population."""
    seeds: Annotated[int, count(1, 1000)] = 3
    """Seeds per trial."""
    rungs: Annotated[int, count(1, 10)] = 3
    """Budgets that a trial passes through, each `reduction` times the one before."""
    reduction: Annotated[int, count(2, 100)] = 2
    """One trial in this many goes on to the next rung."""
    final_seeds: Annotated[int, count(1, 10_000)] = 8
    """Fresh seeds on which the winner is measured again."""
    storage: OptionalText = None
    """An Optuna storage URL that several workers share, or `${NAME}` to read it from the
    environment. null: a file in the run folder."""
    study: Annotated[str, reads(to_text)] = "jaxrl"
    """The study's name in the storage."""


class PBTConfig(Section):
    space: dict[str, Annotated[Any, reads(to_range)]] = Field(min_length=1)
    """Traced agent key to a range `{low, high, log}`. Each member starts at a random point."""
    every_iterations: Annotated[int, count()]
    """Iterations between rounds of selection."""
    fraction: Annotated[float, reads(NumberLimits(0, 0.5, above=True))] = 0.25
    """The share of a sweep point's members, the weakest, that copy one of the same share of its
    strongest."""
    perturb: Annotated[float, reads(NumberLimits(0, 1))] = 0.1
    """A copied setting moves up or down by this share of its range."""
