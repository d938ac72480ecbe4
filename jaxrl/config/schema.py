"""The whole config: its sections, the defaults that depend on other keys, and the cross-checks."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import (
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from jaxrl.config.agents import AgentConfig
from jaxrl.config.definitions import read_agent, section_for
from jaxrl.config.fields import ONE_OR_MORE, Name, short_form
from jaxrl.config.guidance import (
    LEVEL,
    TOP_LEVEL,
    CurriculumConfig,
    DemonstrationsConfig,
    InitFrom,
    TeacherConfig,
)
from jaxrl.config.layers import merge
from jaxrl.config.players import WORLD_STATE, PlayersConfig, Seating, SelfPlayConfig
from jaxrl.config.regimes import MAX_STEPS_PER_ITERATION
from jaxrl.config.section import Conflict, Section
from jaxrl.config.sections import (
    Budget,
    CheckpointConfig,
    CollectConfig,
    EnvConfig,
    EvaluateConfig,
    LogConfig,
    NetworkConfig,
    PBTConfig,
    RuntimeConfig,
    StopConfig,
    TuneConfig,
)
from jaxrl.config.values import (
    EMPTY_IF_NULL,
    NONE_IF_NULL,
    Schedule,
    count,
    suggestion,
)

MAX_MEMBERS = 100_000
EVALUATION_ENVS = ("env", "test_env")  # the keys of `evaluate` that are laid over `env`
# The sections that have traced keys, as `agent` does.
GUIDANCE = ("teacher", "demonstrations", "curriculum", "self_play")


def _may_import(info: ValidationInfo) -> bool:
    """Whether a user's agent is imported to check its keys. See `ConfigLayer.imports`."""
    return (info.context or {}).get("imports", True)


class Config(Section):
    """A validated, immutable config. Its fields are the keys of a config file."""

    env: EnvConfig
    agent: Annotated[AgentConfig, PlainValidator(lambda v, info: read_agent(v, _may_import(info)))]
    network: NetworkConfig = NetworkConfig()
    collect: CollectConfig = CollectConfig()
    stop: StopConfig = StopConfig()
    schedule_budget: Budget = Budget()
    """The budget that `fraction` schedules refer to, if not that of `stop`."""
    init_from: Annotated[InitFrom | None, short_form("run"), NONE_IF_NULL] = None
    """A run folder, or the keys below, whose weights and normalisers start this run."""
    teacher: Annotated[TeacherConfig | None, short_form("policy"), NONE_IF_NULL] = None
    """A policy that the agent learns to imitate on the steps that it collects."""
    demonstrations: Annotated[DemonstrationsConfig | None, short_form("source"), NONE_IF_NULL] = (
        None
    )
    """Recorded steps, which the agent clones or replays."""
    curriculum: Annotated[CurriculumConfig | None, NONE_IF_NULL] = None
    """Raises each member's `level` as it succeeds. Schedules in the unit `level` follow that."""
    players: PlayersConfig = PlayersConfig()
    """For an env with several players: who shares a policy."""
    self_play: SelfPlayConfig = SelfPlayConfig()
    """Training against earlier versions of the policy."""
    seed: Annotated[int, count(0, 2**31 - 1)] = 0
    """The first seed."""
    num_seeds: Annotated[int, count(1, MAX_MEMBERS)] = 1
    """Members per point of the sweep, with seeds `seed`, `seed + 1`, and so on."""
    sweep: Annotated[dict[str, Any], EMPTY_IF_NULL] = Field(default_factory=dict)
    """Dotted key to a list of values. The run trains the grid of all of them, times the seeds."""
    evaluate: EvaluateConfig = EvaluateConfig()
    log: LogConfig = LogConfig()
    callbacks: Annotated[tuple[Name, ...], ONE_OR_MORE] = ()
    """Functions, each named like an env, that are called with a `Progress` at every log point. One
    that returns true stops the run. `jaxrl tune` calls them only in the winner's last run."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    tune: Annotated[TuneConfig | None, NONE_IF_NULL] = None
    """The search that `jaxrl tune` runs. `jaxrl train` does not read it."""
    pbt: Annotated[PBTConfig | None, NONE_IF_NULL] = None
    """Population-based training, for agents without replay."""

    # What the user wrote, without defaults: a sweep or an override may change the defaults too.
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)
    _places: dict[tuple[str, ...], str] = PrivateAttr(default_factory=dict)
    _imports: bool = PrivateAttr(default=True)

    @model_validator(mode="wrap")
    @classmethod
    def _resolve(cls, data: Any, validate: Any, info: ValidationInfo) -> Config:
        if not isinstance(data, dict):
            return validate(data)
        config = validate(_with_defaults(data, _may_import(info)))
        config._given, config._imports = data, _may_import(info)
        for check in _CHECKS:
            check(config)
        return config

    @property
    def settings(self) -> dict[str, float | Schedule | None]:
        """The traced settings: the agent's by field name, and others by dotted key."""
        found = self.agent.settings
        for name in GUIDANCE:
            if section := getattr(self, name):
                found |= {f"{name}.{key}": value for key, value in section.settings.items()}
        if self.curriculum:
            found[LEVEL] = Schedule(LEVEL, "linear", ((0, 0), (TOP_LEVEL, TOP_LEVEL)))
        return found

    @property
    def _seating(self) -> Seating:
        read = (*(self.network.actor_inputs or ()), *(self.network.critic_inputs or ()))
        return Seating(self.players.teams, self.players.identify, WORLD_STATE in read)

    def _env_for(self, key: str) -> EnvConfig:
        """`env` with `evaluate.env` or `evaluate.test_env`, as `key` says, laid over it."""
        if not (changes := getattr(self.evaluate, key)):
            return self.env
        return EnvConfig.model_validate(merge(dict(self._given["env"]), changes, ("env",)))

    @property
    def steps_per_iteration(self) -> int | None:
        """The env steps of one iteration, or None where whole episodes are collected."""
        steps = self.collect.steps_per_env
        return None if steps is None else steps * self.collect.num_envs

    @property
    def window_length(self) -> int:
        """The consecutive steps in one training window: 1 without a core."""
        if self.network.core == "none":
            return 1
        return self.agent.window_length(self.collect.steps_per_env)

    def iterations_of(self, budget: Budget) -> int | None:
        """The iterations after which a budget is met, if that is known in advance."""
        steps = self.steps_per_iteration
        by_steps = -(-budget.env_steps // steps) if budget.env_steps and steps else None
        return min(filter(None, (budget.iterations, by_steps)), default=None)

    def fraction_budget(self) -> tuple[str, int]:
        """The unit and size of the budget that `fraction` refers to: the one that is met first."""
        budget = self.schedule_budget if has_budget(self.schedule_budget) else self.stop
        steps, iterations = self.steps_per_iteration or 0, budget.iterations or 0
        if budget.env_steps and not 0 < iterations * steps < budget.env_steps:
            return "env_steps", budget.env_steps
        return "iterations", iterations


def has_budget(budget: Budget) -> bool:
    return bool(budget.iterations or budget.env_steps)


def _with_defaults(data: dict[str, Any], imports: bool) -> dict[str, Any]:
    try:
        agent = section_for(data.get("agent"), imports)
    except ValueError:
        return data  # reported by the field
    network, collect = data.get("network") or {}, data.get("collect") or {}
    if not (isinstance(network, dict) and isinstance(collect, dict)):
        return data
    env = data.get("env")
    if isinstance(env, dict) and str(env.get("id")).startswith("atari:"):
        data, network = {**data, "env": {"frame_stack": 4, **env}}, {"torso": "cnn", **network}
        if network["torso"] == "cnn":
            network = {"hidden": (512,), **network}
    torso = network.get("torso", "mlp")
    torso = torso.strip().lower() if isinstance(torso, str) else "own"
    by_torso = {
        "mlp": {},
        "cnn": {"hidden": (128,), "activation": "relu"},
        "impala": {"hidden": (256,), "activation": "relu"},
        "residual": {"hidden": (), "activation": "relu"},
    }.get(torso, {"hidden": ()})
    by_agent = dict(agent.section_defaults["collect"])
    if collect.get("steps_per_env") is not None:
        by_agent.pop("episodes_per_env", None)
    if (by_agent | collect).get("episodes_per_env") is not None:
        del by_agent["steps_per_env"]
    budgets = [data.get(name) for name in ("stop", "schedule_budget")]
    budgeted = any(b.get(k) for b in budgets if isinstance(b, dict) for k in Budget.model_fields)
    return {
        **data,
        "agent": {**({} if budgeted else agent.unbudgeted_defaults), **data["agent"]},
        "network": {**agent.section_defaults["network"], **by_torso, **network},  # type: ignore[dict-item]
        "collect": {**by_agent, **collect},
    }


def _check_stop(config: Config) -> None:
    if all(value is None for _, value in config.stop):
        raise Conflict(
            "stop",
            "nothing ends this run. Set one of stop.env_steps, stop.iterations, stop.episodes, "
            "stop.mean_return and stop.seconds",
        )
    if (config.iterations_of(config.stop) or 0) >= 2**31:
        raise Conflict(
            "stop.env_steps", "this takes 2^31 iterations or more. Raise collect.num_envs"
        )
    if has_budget(config.stop) or has_budget(config.schedule_budget):
        return
    for key in _scheduled(config, "fraction"):
        raise Conflict(
            key,
            "a schedule in fraction needs a budget. Set stop.env_steps or stop.iterations, "
            "or give this key a number or a schedule in env_steps or iterations",
        )


def setting_key(name: str) -> str:
    """Return the dotted key of a setting."""
    return name if "." in name else f"agent.{name}"


def _scheduled(config: Config, unit: str) -> list[str]:
    """List the keys that follow a schedule in this unit."""
    values = config.settings | {f"env.params.{k}": x for k, x in config.env.params.items()}
    return [setting_key(k) for k, x in values.items() if isinstance(x, Schedule) and x.unit == unit]


def _check_guidance(config: Config) -> None:
    for key in () if config.curriculum else _scheduled(config, LEVEL):
        raise Conflict(
            key,
            "a schedule in level needs a curriculum. Add one, like curriculum: {metric: "
            "train_return, above: 100}",
        )
    shown = config.demonstrations
    if shown and not (shown.pretrain_gradient_steps or shown.weight or shown.replay_share):
        swept = [*config.sweep, *(config.tune.space if config.tune else ())]
        if not any(key.startswith("demonstrations") for key in swept):
            raise Conflict(
                "demonstrations",
                "nothing uses them. Set pretrain_gradient_steps, weight or replay_share",
            )
    if shown and shown.replay_share and config.agent.regime == "epochs":
        raise Conflict(
            "demonstrations.replay_share",
            f"{config.agent.label} has no replay. Use demonstrations.weight, or dqn, sac or td3",
        )


def _check_agent(config: Config) -> None:
    config.agent.check_against(config)
    if (config.steps_per_iteration or 0) > MAX_STEPS_PER_ITERATION:
        raise Conflict("collect", "num_envs times steps_per_env is above 2^30. Lower one of them")


def _check_evaluation(config: Config) -> None:
    for key in EVALUATION_ENVS:
        try:
            params = config._env_for(key).params
        except ValidationError as error:
            problems: Any = [
                {**problem, "loc": ("evaluate", key, *problem["loc"])} for problem in error.errors()
            ]
            raise ValidationError.from_exception_data(error.title, problems) from None
        for name in getattr(config.evaluate, key).get("params") or ():
            if isinstance(params.get(name), Schedule):
                raise Conflict(
                    f"evaluate.{key}.params.{name}",
                    "evaluations under a schedule could not be compared. Give one value",
                )


def _check_shards(config: Config) -> None:
    shards, sizes = config.runtime.env_shards, {"collect.num_envs": config.collect.num_envs}
    sizes |= config.agent.sizes_to_shard(config.window_length)
    for key, size in sizes.items():
        if size % shards:
            raise Conflict(
                key,
                f"runtime.env_shards cannot split {size} (envs, samples or windows) into {shards} "
                "equal parts. Change one of the two keys",
            )


def _check_pbt(config: Config) -> None:
    if config.pbt is None or config.agent.definition is None:
        return
    traced = {f"agent.{name}": mark for name, mark in config.agent.traced().items()}
    for key, bounds in config.pbt.space.items():
        if key not in traced:
            raise Conflict(
                "pbt.space", f"{key} is not a traced agent key.{suggestion(key, traced)}"
            )
        if key.removeprefix("agent.") not in config.settings:
            raise Conflict(key, "pbt.space searches this key, so give it a number")
        if key in config.sweep:
            raise Conflict("pbt.space", f"{key} is also swept. Remove it from one of the two")
        try:
            traced[key].limits(bounds.low), traced[key].limits(bounds.high)
        except ValueError as error:
            raise Conflict("pbt.space", f"{key}: {error}") from None


_CHECKS = (_check_stop, _check_agent, _check_guidance, _check_shards, _check_pbt, _check_evaluation)
