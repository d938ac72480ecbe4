import json
import shutil
import subprocess
import sys
import zipfile

import imageio.v3 as imageio
import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import jaxrl
from tests.probes import config_for
from tests.run.helpers import ROOT, write_config

pytestmark = pytest.mark.usefixtures("kept_programs")


def python(script, *arguments, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=cwd,
        text=True,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("list presets", 0),
        ("train ppo_cartpole agent.gamma=2", 2),
        ("eval nowhere", 2),
        ("train ppo_cartpole --agent.gamma 1", 2),
    ],
)
def test_help_and_bad_input_do_not_import_jax(arguments, status):
    script = (
        "import sys, jaxrl.cli\ntry: jaxrl.cli.main()\nexcept SystemExit as e: print(e.code, "
        "'jax' in sys.modules)"
    )
    assert python(script, *arguments.split()).splitlines()[-1] == f"{status} False"


def test_an_error_found_with_the_env_names_the_line_and_leaves_no_folder(cli, tmp_path):
    (tmp_path / "a.yaml").write_text("extends: ppo_cartpole\nenv:\n  params: {gravty: 3}\n")
    status, out, err = cli("train", tmp_path / "a.yaml", "--out", tmp_path / "run")
    assert (status, out) == (2, "") and "a.yaml:3: env.params.gravty" in err and "gravity?" in err
    assert not (tmp_path / "run").exists()


def test_explain(cli):
    text = cli(
        "explain",
        "ppo_cartpole",
        "agent.minibatch_size=200",
        "num_seeds=2",
        "sweep.agent.gamma=[0.9, 0.99]",
    ).out
    for part in (
        "4 members; 1 compile",
        "4 envs x 128 steps = 512 env steps",
        "3 minibatches (2 x 200 + 1 x 112 samples",
        "exactly 977 iterations",
        "11,720 gradient_steps",
        "9,155 parameters",
    ):
        assert part in text
    plan = json.loads(
        cli(
            "explain",
            "dqn_cartpole",
            "sweep.network.hidden=[[8], [9]]",
            "agent.target_tau=0.001",
            "--json",
        ).out
    )
    assert plan["compiles"] == 2 and "lags by about 500,000" in plan["warnings"][0]


def test_train_prints_the_plan_and_a_table_and_exits_3_on_divergence(cli, tmp_path, monkeypatch):
    path = write_config(
        tmp_path / "mine.yaml",
        config_for("ppo", {"sweep": {"env.params.bad_reward_at": [-1, 2]}, "num_seeds": 2}),
    )
    monkeypatch.chdir(tmp_path)
    status, out, err = cli("train", path)
    assert status == 3 and "One iteration collects 2 envs x 4 steps" in err and "steps/s" in err
    assert [line.split()[-1] for line in out.splitlines()[:3]] == [
        "stopped_by",
        "iterations",
        "diverged",
    ]
    (folder,) = tmp_path.glob("runs/mine-*")
    assert "already holds a run" in cli("train", path, "--out", folder).err
    assert cli("resume", folder, "stop.iterations=5").status == 3
    assert [m["iterations"] for m in jaxrl.load(folder).summary] == [5, 5, 0, 0]
    assert "diverged" in cli("report", folder).out


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Observations near 1000; the reward falls."""
    folder = tmp_path_factory.mktemp("trained")
    changes = {
        "env.kwargs.continuous": True,
        "network.core": "lstm",
        "agent.normalize_observations": True,
        "evaluate": {"episodes": 3, "every_iterations": 1},
        "num_seeds": 2,
    }
    reward = {"unit": "iterations", "linear": {0: 50, 4: 1}}
    return folder, jaxrl.train(
        config_for("ppo", changes, offset=1000, bonus=1, reward=reward), out=folder
    )


def played(policy, observations):
    actions, carry = [], None
    for obs in observations:
        action, carry = policy(obs, carry)
        actions.append(np.asarray(action))
    return np.array(actions)


OBSERVATIONS = [[1000.0, 0], [1001, 0], [1002, 0]]


def test_eval_takes_the_best_policy_if_asked(cli, tmp_path):
    """Evaluation charges for what training pays for, so the first policy is the best."""
    evaluate = {"episodes": 1, "every_iterations": 1, "env.params.bonus": -1}
    changes = {"env.kwargs.continuous": True, "evaluate": evaluate, "agent.gamma": 0}
    (member,) = jaxrl.train(config_for("ppo", changes, bonus=1), out=tmp_path).summary
    assert member["best_eval_return"] > member["eval_return"] + 0.1
    (best,) = json.loads(cli("eval", tmp_path, "--json", "--best").out)["members"]
    assert best["mean_return"] == pytest.approx(member["best_eval_return"], abs=1e-3)


def test_eval(cli, trained):
    folder, run = trained

    def evaluated(*arguments):
        return json.loads(cli("eval", folder, "--json", *arguments).out)["members"][-1]

    bonus = played(run.policy(1), OBSERVATIONS).sum()
    final = evaluated("--episodes", 131)
    assert (final["member"], final["episodes"], final["mean_return"]) == (
        1,
        131,
        pytest.approx(3 + bonus, abs=1e-3),
    )
    assert run.summary[1]["eval_return"] == pytest.approx(final["mean_return"], abs=1e-3)
    assert evaluated("env.params.reward=10", "--episodes", 131)["mean_return"] == pytest.approx(
        30 + bonus, abs=1e-3
    )
    assert run.summary[1]["best_iteration"] == 4  # the earlier ones played an easier env
    sampled = evaluated("--sample", "--member", 1)
    assert sampled["std"] > 0.5
    assert np.diff(sampled["interval"]) == pytest.approx(2 * 1.984 * sampled["std"] / 10, rel=1e-3)
    assert "only env keys" in cli("eval", folder, "agent.gamma=0.5").err
    assert "trained on the spaces" in cli("eval", folder, "env.kwargs.continuous=false").err


def test_a_policy_opens_without_its_env_and_exports_to_plain_jax(cli, trained, tmp_path):
    folder, run = trained
    assert cli("export", folder, "--member", 1, "--out", tmp_path / "policy.bin").status == 0
    assert "part of the run" in cli("export", folder, "--out", folder / "metrics.csv").err
    script = f"""
import json, pickle, sys, jax, numpy as np
exported = jax.export.deserialize(bytearray(open(sys.argv[2], "rb").read()))
carry, actions = np.zeros((5, exported.in_avals[-1].shape[1]), np.float32), []
for obs in {OBSERVATIONS}:
    action, carry = exported.call(np.float32([obs] * 5), carry)
    actions.append(action[4].tolist())
assert not {{"jaxrl", "flax"}} & set(sys.modules)
import jaxrl, orbax.checkpoint
pickle.loads = pickle.load = None
loaded = jaxrl.load(sys.argv[1]).policy(1)({OBSERVATIONS[0]})[0].tolist()
assert not {{"gymnax", "gymnasium", "tests.probes"}} & set(sys.modules)
print(json.dumps([actions, loaded]))
"""
    actions, loaded = json.loads(python(script, folder, tmp_path / "policy.bin", cwd=tmp_path))
    expected = played(run.policy(1), OBSERVATIONS)
    np.testing.assert_allclose(actions, expected, atol=1e-4)
    np.testing.assert_allclose(loaded, expected[0], atol=1e-6)


def test_a_policy_takes_one_observation_or_a_batch(trained):
    policy = trained[1].policy()
    actions, carry = policy(OBSERVATIONS)
    assert (actions.shape, carry.shape, policy.value(OBSERVATIONS).shape) == ((3, 1), (3, 8), (3,))
    np.testing.assert_allclose(policy(OBSERVATIONS[2])[0], actions[2], atol=1e-5)
    drawn = policy(np.tile(OBSERVATIONS[0], (200, 1)), key=jax.random.key(0))[0]
    assert (drawn.min(), drawn.max()) == (-1, 1)
    with pytest.raises(jaxrl.ConfigError, match=r"Box\(\[2\], float32\).*got the shape \[3\]"):
        policy([1, 2, 3])
    with pytest.raises(jaxrl.ConfigError, match="holds nan"):
        policy([1, np.nan])
    with pytest.raises(jaxrl.ConfigError, match="from 0 to 1"):
        trained[1].policy(2)


def test_a_policy_speaks_the_envs_types_and_refuses_values_outside_the_space():
    run = jaxrl.train(config_for("dqn", {"env.id": "gymnasium:FrozenLake-v1"}))
    action, _ = run.policy()(15)
    assert isinstance(action, np.integer) and action in range(4)
    assert jax.jit(lambda obs: run.policy()(obs)[0])(15) == action
    for value in (16, -1, 0.5, np.nan):
        with pytest.raises(jaxrl.ConfigError, match=rf"holds {value}.* of Discrete\(16\)"):
            run.policy()([0, value])


def test_render(cli, trained, tmp_path):
    assert cli("render", trained[0]).status == 2 and not list(trained[0].glob("*.gif"))
    jaxrl.train(config_for("dqn", {"env.id": "Catch-bsuite"}), out=tmp_path)
    assert "10 frames" in cli("render", tmp_path).out
    assert cli("render", tmp_path, "--sample", "--out", tmp_path / "a.mp4").status == 0
    video = imageio.imread(tmp_path / "a.mp4", plugin="FFMPEG")
    assert video.shape == (10, 240, 120, 3) and video[0, :24].max() > 100 > video[5, :20].max()
    assert "End --out in .gif, .mp4 or .html" in cli("render", tmp_path, "--out", "a.avi").err
    assert (
        len(
            {
                frame.convert("RGB").tobytes()
                for frame in ImageSequence.Iterator(Image.open(tmp_path / "member-0.gif"))
            }
        )
        == 10
    )


def test_a_built_wheel_has_the_presets(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = (
        "from jaxrl.config import loading; print(*loading.presets().values(), sep='\\n'); "
        "loading.load_config('ppo_cartpole')"
    )
    assert python(script, cwd=tmp_path / "site").splitlines() == [
        str(tmp_path / "site/jaxrl/presets" / path.name)
        for path in sorted(ROOT.glob("configs/*.yaml"))
    ]


def test_the_sample_of_format_1_opens_and_resumes(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/format-1", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    run = jaxrl.load(folder)
    assert run.metrics.env_steps.tolist() == expected["env_steps"]
    for member, values in enumerate(expected["values"]):
        np.testing.assert_allclose(run.policy(member).value(expected["obs"]), values, rtol=2e-3)
    exported = jax.export.deserialize(bytearray((folder / "policy.bin").read_bytes()))
    assert (
        exported.call(np.float32(expected["obs"]), np.zeros((3, 2), np.float32))[0].tolist()
        == expected["actions"]
    )
    assert cli("resume", folder, "stop.env_steps=60").status == 0
    assert [member["env_steps"] for member in jaxrl.load(folder).summary] == [60] * 3
    (folder / "summary.json").write_text('{"format": 99}')
    with pytest.raises(jaxrl.ConfigError, match="Upgrade jaxrl"):
        jaxrl.load(folder)
