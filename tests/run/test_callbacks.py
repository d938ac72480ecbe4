"""Callbacks that a config names, and the policy that a callback can reach."""

import functools
import pickle
import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.explain import explain
from jaxrl.cli.train import resume, train
from jaxrl.config.loading import load_config
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.learn.build import make_actor
from jaxrl.run.callbacks import callbacks_of
from tests.probes import CLOCK, config_for, flat_weights

MINE = """
import pathlib

class Record:
    def __call__(self, progress):
        with open(pathlib.Path(__file__).with_name("seen"), "a") as file:
            print(progress.iteration, int(progress.policy().normalizer.samples), file=file)

def stop(progress, at=2):
    return progress.iteration == at

def wrong(state, metrics): ...
"""
CONFIG = f"""
env: {{id: "{CLOCK}"}}
agent: {{name: pqn, normalize_observations: true, epochs: 1, num_minibatches: 1}}
network: {{hidden: []}}
collect: {{num_envs: 2, steps_per_env: 3}}
stop: {{iterations: 4}}
evaluate: {{episodes: 0}}
callbacks: [mine.py:Record, mine.py:stop]
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "c.yaml").write_text(CONFIG)
    return tmp_path


def test_named_callbacks_run_from_the_command_line_and_after_a_resume(project):
    train(str(project / "c.yaml"), out=project / "run")
    assert (project / "seen").read_text() == "1 6\n2 12\n"
    resume(project / "run")
    assert (project / "seen").read_text() == "1 6\n2 12\n3 18\n4 24\n"
    resume(project / "run", ["callbacks=[]"])

    (imported,) = [n for n, m in sys.modules.items() if f"{project}/mine.py" in repr(m)]
    del sys.modules[imported]
    statistics = jaxrl.load(project / "run").policy().normalizer
    assert imported not in sys.modules
    np.testing.assert_allclose(statistics[1:], [[1, 0], [2 / 3, 2.0**120]], atol=1e-6)


def test_a_callback_reaches_the_policy_of_each_member_that_has_started():
    kept, policies = [], {}

    def record(progress):
        (member,) = progress.metrics["member"]
        kept.append(pickle.loads(pickle.dumps(progress)) if member else progress)
        policies[member, progress.iteration] = progress.policy(member), progress.policy()
        if member == 0:
            with pytest.raises(jaxrl.ConfigError, match="Member 1 has not started"):
                progress.policy(1)

    changes = {"num_seeds": 2, "runtime.members_per_batch": 1, "stop.iterations": 2}
    run = jaxrl.train(config_for("pqn", {**changes, "callbacks": record}, bonus=1))
    flat = {at: [p._weights.flat for p in pair] for at, pair in policies.items()}
    for member in (0, 1):
        np.testing.assert_array_equal(flat[member, 2][0], flat_weights(run, member))
        assert (flat[member, 1][0] != flat[member, 2][0]).any()
    np.testing.assert_array_equal(flat[1, 1][1], flat_weights(run, 0))
    early, late, obs = policies[1, 1][0], policies[1, 2][0], np.float32([1, 0])
    assert early.value(obs) != late.value(obs) == run.policy(1).value(obs)
    assert late.normalizer is None
    for progress in (kept[0], kept[-1]):
        with pytest.raises(jaxrl.ConfigError, match="inside the callback"):
            progress.policy()


def test_a_wrong_signature_is_refused_by_name_before_anything_is_written(project):
    config, words = str(project / "c.yaml"), [f"callbacks={project}/mine.py:wrong"]
    message = r"command line: callbacks: wrong\(state, metrics\) .* wrong\(progress\)"
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(config, words, out=project / "run")
    assert not (project / "run").exists()
    with pytest.raises(jaxrl.ConfigError, match=message):
        explain(config, words)


async def later(progress): ...


class Needy:
    def __init__(self, path): ...

    def __call__(self, progress): ...


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: None, r"<lambda>\(\) cannot be called with one"),
        (later, "calling later would not run"),
        (Needy, "(?s)building Needy without arguments.*path"),
        ("math:pi", "expected a function.*got float"),
        ("record", "package.module:Name"),
    ],
    ids=range(5),
)
def test_what_cannot_be_a_callback_is_refused(callback, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        callbacks_of(config_for(), [callback])


def test_the_configs_callbacks_come_first_and_hold_for_the_whole_run():
    given = [[].append, functools.partial(Needy.__call__, None), max]
    assert callbacks_of(config_for(changes={"callbacks": print}), given) == [print, *given]
    with pytest.raises(jaxrl.ConfigError, match="holds for the whole run"):
        load_config(config_for(), {"sweep.callbacks": ["a:b", "a:c"]})


def test_the_normalizer_has_the_form_of_the_observation():
    spaces = {"a": Discrete((3,), (0,)), "b": (Box((2,)), Box((5,)))}
    config = config_for(changes={"agent.normalize_observations": True})
    actor = make_actor(config, EnvSpec(spaces, Discrete((2,), (0,))))
    weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), actor.weight_shapes)
    found = jaxrl.Policy(actor, weights, {}, None).normalizer
    assert found["a"] is None and [part.mean.shape for part in found["b"]] == [(2,), (5,)]
