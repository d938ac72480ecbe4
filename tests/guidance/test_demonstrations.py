import warnings

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError
from jaxrl.storage import datasets
from tests.guidance import envs
from tests.guidance.helpers import ENVS, command, config, cued, first_policy, train
from tests.guidance.test_teachers import CORE, remembered
from tests.run.helpers import stop_at


def write(path, box=False, **changes):
    """Two episodes of `Cue`, one for each cue, in which every step pays 1."""
    cue, time = np.repeat([[-1.0], [1.0]], 4, 0), np.arange(8)[:, None] % 4
    arrays = {"obs.hidden": cue, "obs.first": cue * (time == 0), "reward": np.ones(8)}
    arrays |= {"next_obs.hidden": cue, "next_obs.first": 0 * cue}
    arrays |= {"action": 4 + cue if box else 5 + (cue[:, 0] > 0)}
    arrays |= {"terminated": time[:, 0] == 3, "truncated": np.zeros(8, bool)}
    np.savez(path, **{k: x for k, x in (arrays | changes).items() if x is not None})
    return path


def test_pretraining_clones_before_the_first_env_step_and_starts_the_statistics(tmp_path):
    shown = {"source": write(tmp_path / "d.npz", box=True), "pretrain_gradient_steps": 300}
    own = {
        "demonstrations": shown | {"pretrain_learning_rate": 0.02},
        "agent.normalize_observations": True,
    }
    trainer = jaxrl.Trainer(config("sac", own))
    policy = trainer.policy(state := trainer.init())
    assert np.ravel(policy(cued(-1, 1))[0]) == pytest.approx([3, 5], abs=0.05)
    assert (policy.normalizer["first"].samples, policy.normalizer["first"].variance) == (8, 0.25)
    np.testing.assert_array_equal(state.learner.extra.target, state.learner.weights.flat)


def test_a_core_is_cloned_with_the_carry_of_its_episode_so_far(tmp_path):
    # A window of 2 steps that starts late in an episode does not hold the cue.
    shown = {"source": write(tmp_path / "d.npz", **{"obs.hidden": None}), "weight": 1}
    run = train(
        "ppo", CORE, {"demonstrations": shown, "agent.sequence_length": 2, "stop.iterations": 15}
    )
    assert remembered(run.policy()) == [5, 6]
    assert run.metrics["cloning_loss"].iloc[-1] < 0.02


def test_replay_has_its_share_of_demonstrations_and_learns_their_values(tmp_path):
    share = {"unit": "iterations", "step": {0: 0.25, 1: 1}}
    shown = {"source": write(tmp_path / "d.npz"), "replay_share": share}
    agent = {"gamma": 0.5, "n_step": 2, "prioritized": True, "target_every_env_steps": 32}
    trainer = jaxrl.Trainer(
        config("dqn", {"demonstrations": shown, "agent": agent, "stop.iterations": 99})
    )
    state = trainer.init()
    assert [(x.env_index == -1).sum() for x in trainer.inspect(state).minibatches()] == [4] * 4
    for _ in range(99):
        state, _ = trainer.step(state)
    # The env pays nothing. Later steps look alike, so v = mean(1.5 + v / 4, 1.5, 1) for them.
    later = 4 / 3 / (1 - 1 / 12)
    assert trainer.policy(state).value(cued(-1, 1)) == pytest.approx(
        [1.5 + later / 4] * 2, abs=0.15
    )


def test_cloned_q_values_lead_by_a_margin_and_grow_no_further(tmp_path):
    shown = {"source": write(tmp_path / "d.npz"), "pretrain_gradient_steps": 5000}
    policy = first_policy(config("dqn", {"demonstrations": shown}))
    assert policy(cued(-1, 1))[0].tolist() == [5, 6]
    assert np.abs(policy.value(cued(-1, 1))).max() < 2


def test_the_dataset_is_an_argument_of_the_program(tmp_path):
    many = {
        "obs.hidden": np.ones((777, 1)),
        "obs.first": np.ones((777, 1)),
        "action": np.full(777, 5),
    }
    np.savez(tmp_path / "d.npz", **many)
    (batch,) = jaxrl.Trainer(
        config("ppo", {"demonstrations": {"source": tmp_path / "d.npz", "weight": 1}})
    )._batches
    traced = batch.program.trace_chunk(batch.hparams()).jaxpr
    assert sum(777 in x.shape for x in traced.in_avals) == 4
    assert not any(777 in np.shape(x) for x in jax.tree.leaves(traced.consts))


@pytest.mark.parametrize("env", ["Cue", "Luck"])
def test_record_writes_what_the_policy_did(tmp_path, capsys, env):
    own = {"env.params.pay": 2} if env == "Cue" else {"env": {"id": f"{ENVS}:Luck", "kwargs": {}}}
    run, file = train("ppo", own, out=tmp_path / "run"), tmp_path / "out/d.npz"
    said = command(capsys, "record", run.path, "--episodes", 130, "--out", file)
    data, length = datasets.read(str(file)), 4 if env == "Cue" else 1
    assert (
        f"130 episodes, {130 * length} steps, mean return {data['reward'].sum() / 130:.4g}" in said
    )
    obs = (
        {"hidden": data["obs.hidden"], "first": data["obs.first"]} if env == "Cue" else data["obs"]
    )
    np.testing.assert_array_equal(data["action"], run.policy()(obs)[0])
    ends = data["truncated" if env == "Cue" else "terminated"]
    assert ends.tolist() == ([False] * (length - 1) + [True]) * 130
    if env == "Cue":  # the last successor is the episode's own
        np.testing.assert_array_equal(data["next_obs.hidden"], data["obs.hidden"])
        assert set(data["obs.hidden"].flat) == {-1, 1}
    jaxrl.Trainer(config("dqn", own, {"demonstrations": {"source": file, "replay_share": 0.5}}))


def test_a_minari_dataset_is_cloned(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    obs = {name: np.float32([[1], [-1], [1]]) for name in ("hidden", "first")}
    steps = {"actions": np.array([5, 6]), "rewards": [1.0, 2.0], "truncations": [False, False]}
    buffers = [
        EpisodeBuffer(observations=obs, terminations=[False, end], **steps) for end in (True, False)
    ]
    spaces = {
        "observation_space": envs.Cue().observation_space(None),
        "action_space": gymnasium.spaces.Discrete(2, start=5),
    }
    with warnings.catch_warnings(action="ignore"):  # it asks for an author
        minari.create_dataset_from_buffers("cue/mine-v0", buffers, **spaces)
    data = datasets.read("minari:cue/mine-v0")
    assert data["next_obs.first"].ravel().tolist() == [-1, 1, -1, 1]
    assert (data["terminated"].tolist(), data["truncated"].tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    shown = {"source": "minari:cue/mine-v0", "pretrain_gradient_steps": 200}
    assert first_policy(config("ppo", {"demonstrations": shown}))(cued(1, -1))[0].tolist() == [5, 6]
    with pytest.raises(
        ConfigError, match=r"demonstrations\.source: .*minari download cue/other-v0"
    ):
        train("ppo", {"demonstrations": shown | {"source": "minari:cue/other-v0"}})


def test_a_run_notices_that_its_dataset_has_changed_and_is_used_without_it(tmp_path, capsys):
    own = {"demonstrations": {"source": write(tmp_path / "d.npz"), "weight": 1}}
    train("ppo", own, out=tmp_path / "run", callbacks=[stop_at(1)])
    write(tmp_path / "d.npz", action=np.full(8, 5))
    with pytest.raises(ConfigError, match=r"demonstrations\.source: this has changed since"):
        train("ppo", own, out=tmp_path / "run", resume=True)
    (tmp_path / "d.npz").unlink()
    assert "mean_return" in command(capsys, "eval", tmp_path / "run", "--episodes=2")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "dqn",
            {"obs.first": np.zeros((8, 3))},
            r"obs.first has the shape \(8, 3\), .* call for \(8, 1\)",
        ),
        ("dqn", {"action": np.zeros(8)}, "action is an array that holds 0.0, .* from 5 to 6"),
        (
            "sac",
            {"action": np.arange(8.0) + 2},
            r"the action in row 5 is \[7.0\], .* \[2.0\] to \[6.0\]",
        ),
        (
            "dqn",
            {"reward": None, "rewards": np.ones(8)},
            "no array reward, which replay needs. Did you mean rewards",
        ),
        (
            "dqn",
            {"reward": np.where(np.arange(8) == 6, np.nan, 1)},
            "reward is not finite in row 6",
        ),
        ("dqn", {"reward": np.array([{}] * 8)}, "is not an .npz file of plain arrays"),
        ("dqn", {"action": None}, "the dataset has no array action"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(tmp_path, name, changes, message):
    shown = {"source": write(tmp_path / "d.npz", name == "sac", **changes), "replay_share": 0.5}
    with pytest.raises(ConfigError, match=rf"demonstrations\.source: .*{message}"):
        train(name, {"demonstrations": shown}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_demonstrations_that_could_not_be_used_are_refused():
    with pytest.raises(ConfigError, match="demonstrations: nothing uses them"):
        config("ppo", {"demonstrations": "d.npz"})
    with pytest.raises(ConfigError, match=r"demonstrations\.replay_share: ppo has no replay"):
        config("ppo", {"demonstrations": {"source": "d.npz", "replay_share": 0.1}})
