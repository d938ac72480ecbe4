"""Whatever an env, an evaluation or a callback does, what has been trained is saved."""

import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError, JaxrlError
from jaxrl.run.driver import Driver
from tests.probes import Clock, Numbered, config_for, flat_weights
from tests.run.helpers import assert_same_run, saved_arrays


class Rig(Numbered):
    """Only one can be open at a time. An episode pays 5."""

    in_use = False

    def __init__(self):
        if Rig.in_use:
            raise RuntimeError("the rig is busy")
        super().__init__(length=5)
        Rig.in_use = True

    def close(self):
        Rig.in_use = False


class Quits(Numbered):
    def step(self, action):
        if self.steps == 9:
            sys.exit(0)
        return super().step(action)


class AsksPython(Clock):
    """A JAX env that calls Python, which fails at an episode's tenth step."""

    def step_env(self, key, state, action, params):
        def pay(time):
            if (time >= 9).any():
                raise RuntimeError("the service is down")
            return np.ones(time.shape, np.float32)

        obs, after, _, done, info = super().step_env(key, state, action, params)
        like = jax.ShapeDtypeStruct((), np.float32)
        reward = jax.pure_callback(pay, like, state.time, vmap_method="broadcast_all")
        return obs, after, reward, done, info


def on(env, changes=None):
    return config_for("ppo", {"env.id": env, **(changes or {})})


def test_an_env_that_can_be_open_only_once_is_evaluated_after_training(tmp_path):
    config = on(Rig, {"collect.num_envs": 1, "evaluate.episodes": 10})
    assert jaxrl.train(config, out=tmp_path).summary[0]["eval_return"] == 5
    with pytest.raises(ConfigError, match=r"(?s)evaluate\.every_iterations: .*the rig is busy"):
        jaxrl.train(config, {"evaluate.every_iterations": 2})
    assert not Rig.in_use


def test_an_env_that_exits_is_an_error_and_its_whole_iterations_are_saved(tmp_path, capsys):
    config = on(Quits, {"log.every_iterations": 100})
    with pytest.raises(JaxrlError, match=r"sys\.exit\(0\)"):
        jaxrl.train(config, out=tmp_path)
    assert "saved up to iteration 2" in capsys.readouterr().err
    run = jaxrl.load(tmp_path)
    assert (run.summary[0]["env_steps"], run.summary[0]["stopped_by"]) == (16, "error")
    healthy = jaxrl.train(config, {"stop.iterations": 2})
    np.testing.assert_array_equal(flat_weights(run), flat_weights(healthy))
    assert jaxrl.train(config, out=tmp_path, resume=True).summary[0]["env_steps"] == 32
    assert "episodes start again" in capsys.readouterr().err


def test_a_jax_env_that_fails_in_a_call_to_python_loses_only_its_chunk(tmp_path):
    config = on(AsksPython, {"env.params.max_steps_in_episode": 20})
    with pytest.raises(Exception, match="the service is down"):
        jaxrl.train(config, out=tmp_path, callbacks=[lambda _: None])
    assert saved_arrays(tmp_path)["state.iteration"] == 2


def test_an_env_that_calls_python_may_have_an_empty_array_in_a_population_s_state():
    class Hollow(AsksPython):
        def reset_env(self, key, params):
            obs, state = super().reset_env(key, params)
            return obs, state.replace(tag=jax.numpy.zeros(0))

        def look(self, state, params):
            return super().look(state.replace(tag=0.0), params)

    run = jaxrl.train(on(Hollow, {"num_seeds": 2}))
    assert [member["train_return"] for member in run.summary] == [3, 3]


CONFIG = config_for("ppo", {"evaluate.episodes": 2})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return jaxrl.train(CONFIG, out=tmp_path_factory.mktemp("whole")).path


def test_a_callback_that_fails_saves_a_run_that_resumes_exactly(tmp_path, whole):
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(CONFIG, out=tmp_path, callbacks=[lambda p: p.iteration == 2 and 1 / 0])
    assert saved_arrays(tmp_path)["state.iteration"] == 2
    with pytest.raises(JaxrlError, match=r"called sys\.exit\(0\)"):
        jaxrl.train(CONFIG, out=tmp_path, resume=True, callbacks=[lambda _: sys.exit(0)])
    assert saved_arrays(tmp_path)["state.iteration"] == 3
    jaxrl.train(CONFIG, out=tmp_path, resume=True)
    assert_same_run(tmp_path, whole)


def test_the_weights_are_on_disk_before_the_closing_evaluation(tmp_path, whole, monkeypatch):
    def fail(*_):
        np.testing.assert_array_equal(*(flat_weights(jaxrl.load(f)) for f in (tmp_path, whole)))
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Driver, "_evaluate", fail)
        with pytest.raises(MemoryError):
            jaxrl.train(CONFIG, out=tmp_path)
    assert jaxrl.load(tmp_path).summary[0]["eval_return"] is None
    jaxrl.train(CONFIG, out=tmp_path, resume=True)
    assert_same_run(tmp_path, whole)
    assert jaxrl.load(tmp_path).policy(best=True).value([1, 0]) == jaxrl.load(whole).policy().value(
        [1, 0]
    )


def test_without_a_folder_the_error_holds_the_run(whole):
    with pytest.raises(ZeroDivisionError) as caught:
        jaxrl.train(CONFIG, callbacks=[lambda p: p.iteration == 4 and 1 / 0])
    np.testing.assert_array_equal(flat_weights(caught.value.run), flat_weights(jaxrl.load(whole)))


def test_a_log_that_cannot_be_written_does_not_cost_the_weights(tmp_path):
    def block_the_log(progress):
        if progress.iteration == 1:
            (tmp_path / "a").mkdir()
            (tmp_path / "b").symlink_to("a")
            (tmp_path / "b").replace(tmp_path / "metrics.csv")

    with pytest.raises(JaxrlError, match=r"Could not write .*metrics\.csv"):
        jaxrl.train(CONFIG, out=tmp_path, callbacks=[block_the_log])
    assert saved_arrays(tmp_path)["state.iteration"] >= 1
