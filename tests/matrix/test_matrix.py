"""Every feature beside every other, through train, stop, resume, eval, export and `init_from`."""

import functools
import json
import socket
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.definitions import built_in_sections
from jaxrl.config.hints import subsection
from jaxrl.config.layers import flatten, stack
from jaxrl.config.loading import load_layer, override_layer
from jaxrl.config.schema import Config
from jaxrl.plan.acceleration import plug_in
from jaxrl.storage import datasets
from tests.compiler import users_environment
from tests.matrix import jax_tasks, pairs, tasks
from tests.matrix.features import CASES, COMMON, FEATURES, GAMES, IN_JAX, KINDS, OPTIONS
from tests.run.helpers import ROOT, assert_same_run, stop_at

INIT_FROM = {"run": "parts", "member": 1, "best": False, "parts": ["actor"]}
LAUNCH = {"coordinator": "", "num_processes": 1, "process_id": 0, "detect": False}
LAUNCH |= {"timeout_seconds": 200}
SEARCH = {"space": {"agent.gamma": [0.1, 0.9]}, "trials": 2, "trials_per_round": 2, "seeds": 1}
SEARCH |= {"rungs": 2, "reduction": 2, "final_seeds": 1, "storage": None, "study": "matrix"}
SECOND_STAGE = {
    "teacher": {"policy": {"run": "first", "member": 1, "best": True}},
    "curriculum": {"metric": "train_return", "below": 0},
}
FEW = pairs.with_each_feature(CASES)  # the cases that CI runs


def data_of(case, dataset="shown.npz"):
    layer = load_layer(COMMON)
    for name, feature in FEATURES.items():
        layer = stack(layer, override_layer(feature.keys)) if name in case else layer
    data = layer.data
    if "teacher" in data:
        data["teacher"]["policy"] = f"{IN_JAX}:{rule_for(data['env']['kwargs']['action'])}"
    if {"ordered minibatches", "env shards"} <= case and "no core" not in case:
        data["agent"]["minibatch_size"] = 12  # so that its windows divide among the shards
    if "opponent" in case:
        data["evaluate"]["opponent"] = f"{IN_JAX}:{rule_for(data['env']['kwargs']['action'])}"
    if "demonstrations" in data:
        data["demonstrations"]["source"] = str(dataset)
    return data


def rule_for(action):
    return action.replace(" ", "_").replace("-", "_")


def write_dataset(file, env):
    """Two short episodes of the teacher's rule. What they lead to is made up."""
    task = tasks.Task(env["kwargs"]["obs"], env["kwargs"]["action"])
    rule, frames, steps = getattr(jax_tasks, rule_for(task.action)), env.get("frame_stack", 1), []
    for time in [0, 1, 2, 3, 4, 0, 1]:
        obs, after = (
            observed(task, [task.look(np, at, 0.1 * at)] * frames) for at in (time, time + 1)
        )
        ends = {"terminated": time == 4, "truncated": False}
        steps.append(datasets.named(obs=obs, action=rule(obs), reward=-1, next_obs=after, **ends))
    np.savez(file, **{name: [np.asarray(x[name]) for x in steps] for name in steps[0]})


def observed(task, frames):
    obs = jax.tree.map(lambda *xs: np.stack(xs), *frames) if len(frames) > 1 else frames[0]
    if task.obs == "masked":
        obs["action_mask"] = frames[-1]["action_mask"]
    return obs


def name_of(case):
    return "-".join(name.replace(" ", "_") for kind in KINDS for name in kind if name in case)


def command(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, words)])
    return capsys.readouterr().out


def played(config, act):
    """The return of `act(obs, carry)`, in the evaluation env as the manual describes it."""
    env = config.env
    task = tasks.Task(env.kwargs["obs"], env.kwargs["action"])
    time, x, total, done, carry = 0, 0.0, 0.0, False, None
    frames = [task.look(np, 0, 0.0)] * env.frame_stack
    in_turn = 2 if env.id.endswith("Turns") else 1
    for _ in range((env.max_episode_steps or 0) // in_turn or tasks.LENGTH):
        action, carry = act(observed(task, frames), carry)
        for _ in range(0 if done else env.action_repeat):
            time, x, reward, done = task.step(time, x, action, 0.0)
            total += reward * (2 if env.wrappers else 1)
        frames = [*frames[1:], task.look(np, time, x)]
    return total


def as_exported(call, config, carry_size):
    """An exported policy takes batches of the actor's entries, and always a carry."""

    def act(obs, carry):
        if entries := config.network.actor_inputs:
            obs = {name: obs[name] for name in entries}
        carry = np.zeros((1, carry_size), np.float32) if carry is None else carry
        *action, carry = call(jax.tree.map(lambda x: np.asarray(x)[None], obs), carry)
        return tuple(action), carry

    return act


def load_onnx(file, config):
    session = onnxruntime.InferenceSession(file)
    kinds = {each.name: each.type[len("tensor(") : -1] for each in session.get_inputs()}

    def call(obs, carry):
        inputs = {}
        for path, x in jax.tree.leaves_with_path({"obs": obs, "carry": carry}):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            inputs[name] = x.astype(kinds[name].replace("float", "float32"))
        return session.run(None, inputs)

    return as_exported(call, config, session.get_inputs()[-1].shape[1])


def load_jax(file, config):
    program = jax.export.deserialize(bytearray(file.read_bytes()))

    def call(*inputs):
        leaves, tree = jax.tree.flatten(inputs)
        typed = [x.astype(kind.dtype) for x, kind in zip(leaves, program.in_avals, strict=True)]
        return jax.tree.leaves(program.call(*tree.unflatten(typed)))

    return as_exported(call, config, program.in_avals[-1].shape[1])


@pytest.mark.usefixtures("kept_programs")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.slow if case in FEW else pytest.mark.thorough)
        for case in CASES
    ],
    ids=name_of,
)
def test_a_case_gives_the_same_answers_by_every_way(tmp_path, capsys, case):
    if "kernels" in case and not plug_in():
        pytest.skip("needs the kernels")
    data, whole, parts = (
        data_of(case, tmp_path / "shown.npz"),
        tmp_path / "whole",
        tmp_path / "parts",
    )
    if "demonstrations" in data:
        write_dataset(tmp_path / "shown.npz", data["env"])
    reference = jaxrl.train(data, out=whole, progress=False)
    assert {member["stopped_by"] for member in reference.summary} <= {"iterations", "env_steps"}
    assert all(member["gradient_steps"] > 0 for member in reference.summary)

    stopped = jaxrl.train(data, out=parts, callbacks=[stop_at(2)], progress=False).summary[0]
    assert (stopped["iterations"], stopped["stopped_by"]) == (2, "interrupted")
    command(capsys, "resume", parts)
    assert_same_run(parts, whole, len(json.loads((whole / "run.json").read_text())["groups"]))

    run, config = jaxrl.load(parts), reference.config
    players = tasks.PLAYERS if case & {*GAMES.split("|")} else [None]

    def mean_return(policy_of):
        return np.mean([played(config, policy_of(player)) for player in players])

    def exported(file, load, player):
        command(
            capsys,
            "export",
            parts,
            "--member=1",
            "--out",
            file,
            *["--player", player] * bool(player),
        )
        return load(file, config)

    expected = mean_return(lambda player: run.policy(1, player=player))
    words = ["--member=1", "--episodes=2", "--greedy", "--json"]
    words += [f"evaluate.baselines.chance={{run: {whole}, member: 1}}"] * ("baselines" in case)
    (evaluated,) = json.loads(command(capsys, "eval", parts, *words))["members"]
    found = {"eval": evaluated["mean_return"]}
    found |= {name: x["eval_return"] for name, x in evaluated.get("baselines", {}).items()}
    if config.evaluate.greedy:
        found["summary"] = run.summary[1]["eval_return"]
    for file, load in (tmp_path / "policy.bin", load_jax), (tmp_path / "policy.onnx", load_onnx):
        value = mean_return(functools.partial(exported, file, load))
        if file.suffix == ".bin" or "bfloat16" not in case:  # ONNX computes in float32
            found[file.name] = value

    origin = INIT_FROM | {"run": parts} | ({} if "critic warm-up" in case else {"parts": None})
    plain = {
        "runtime.kernels": "off",
        "demonstrations": None,
        "teacher": None,
        "evaluate": {"baselines": {}, "opponent": "self"},
    }
    trainer = jaxrl.Trainer(data, {"init_from": origin} | plain)
    state = trainer.init()
    found["init_from"] = mean_return(lambda player: trainer.policy(state, player=player))
    trainer.close()
    tolerance = 0.02 if "bfloat16" in case else 1e-4
    assert found == pytest.approx(dict.fromkeys(found, expected), rel=tolerance)


@pytest.mark.slow
def test_cases_resume_exactly_in_a_new_process_with_the_compiler_that_users_have(tmp_path):
    cases = [
        {
            "gymnax",
            "flat",
            "dict actions",
            "ppo",
            "normalised observations",
            "short last iteration",
        },
        {"python", "flat", "discrete", "dqn", "n-step"},
    ]
    script = """if True:
        import jaxrl, json, sys
        folder, launch, *configs = sys.argv[1], *map(json.loads, sys.argv[2:])
        for i, config in enumerate(configs):
            if launch:
                jaxrl.train(config, launch, out=f"{folder}/parts-{i}", resume=True)
            else:
                jaxrl.train(config, out=f"{folder}/whole-{i}")
                jaxrl.train(config, out=f"{folder}/parts-{i}", callbacks=lambda p: p.iteration == 2)
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = LAUNCH | {"coordinator": f"127.0.0.1:{free.getsockname()[1]}"}
    for changes in ({}, {"runtime.distributed": launch}):
        words = map(json.dumps, [changes, *map(data_of, cases)])
        line = [sys.executable, "-c", script, tmp_path, *words]
        subprocess.run(line, cwd=ROOT, env=users_environment(), check=True)
    for i in range(len(cases)):
        assert_same_run(tmp_path / f"parts-{i}", tmp_path / f"whole-{i}")


@pytest.mark.slow
def test_a_case_can_be_searched_and_its_winner_gives_the_same_return(tmp_path, capsys):
    case = {"python", "masked", "dict actions", "ppo", "gru", "frame stack", "test env"}
    jaxrl.train(data_of(case), out=tmp_path / "first", progress=False)
    (tmp_path / "search.json").write_text(
        json.dumps(data_of(case) | {"tune": SEARCH} | SECOND_STAGE)
    )
    command(capsys, "tune", tmp_path / "search.json", "--out", tmp_path / "study")
    result = json.loads((tmp_path / "study/result.json").read_text())
    run = jaxrl.load(tmp_path / "study" / result["run"])
    assert result["members"][0]["test_return"] == pytest.approx(played(run.config, run.policy()))


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        inner = subsection(field.annotation)
        if prefix + name == "agent":
            yield from (
                key for each in built_in_sections().values() for key in keys_of(each, "agent.")
            )
        elif inner and prefix + name != "env.wrappers":
            yield from keys_of(inner, f"{prefix}{name}.")
        else:
            yield prefix + name


def test_every_config_key_is_in_some_case():
    steps = {"init_from": INIT_FROM, "tune": SEARCH, "runtime": {"distributed": LAUNCH}}
    used = {
        f"{key}." for data in (*map(data_of, CASES), steps, SECOND_STAGE) for key in flatten(data)
    }
    keys = sorted(set(keys_of(Config)))
    assert len(keys) > 100
    assert [key for key in keys if not any(each.startswith(f"{key}.") for each in used)] == []


def test_every_two_features_that_fit_together_meet_in_a_case():
    possible, covered = (
        pairs.possible_pairs(KINDS, OPTIONS),
        set().union(*map(pairs.pairs_in, CASES)),
    )
    assert sorted(map(sorted, possible ^ covered)) == []
    assert set().union(*CASES) == set().union(*FEW) == set(FEATURES)
