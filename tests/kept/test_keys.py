"""Whatever a program depends on is in its key, and the cache stays sound and bounded."""

import concurrent.futures
import os
import sys
import time
import types

import jax
import numpy as np
import pytest

from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.kept import entries, store, trust
from jaxrl.kept.entries import Entries
from jaxrl.kept.store import Store
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups

BASE = {"env": {"id": "CartPole-v1", "params": {"gravity": 9.5}}, "stop": {"iterations": 3}}
BASE |= {"agent": {"name": "dqn"}}
ENVS = EnvCache()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax.config, "_value_holders", dict(jax.config._value_holders))
    jax.config._value_holders["jax_enable_compilation_cache"] = types.SimpleNamespace(value=True)
    return tmp_path / "jaxrl/programs"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The file of a module that was there before this process began."""
    (file := tmp_path / "library.py").write_text("x = 1")
    monkeypatch.setitem(sys.modules, "library", types.SimpleNamespace(__file__=str(file)))
    monkeypatch.setattr(store, "_began", lambda: time.time_ns() + 10**10)
    return file


def found():
    return Store(Entries.open()).load("name")


def change_of(what, monkeypatch, library):
    device = jax.devices()[0]
    match what:
        case "a module's file":
            library.write_text("x = 22")
        case "a library's place":
            monkeypatch.setattr(sys.modules["jaxrl"].__spec__, "origin", "elsewhere")
        case "XLA's flags":
            monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
        case "an option of JAX":
            jax.config._value_holders["jax_enable_x64"] = types.SimpleNamespace(value=True)
        case "the device":
            other = types.SimpleNamespace(client=device.client, platform="gpu", device_kind="H100")
            monkeypatch.setattr(jax, "devices", lambda count=jax.device_count(): [other] * count)  # noqa: B008
        case "the CPU":
            monkeypatch.setitem(store.__cpu_features__, "AVX2048", True)
        case "the cores":
            monkeypatch.setattr(store, "cores", lambda: 1000)


CHANGES = "a module's file, a library's place, XLA's flags, an option of JAX, the device, the CPU"


@pytest.mark.parametrize("what", [*CHANGES.split(", "), "the cores"])
def test_an_entry_is_void_after_a_change_of(folder, library, monkeypatch, what):
    Store(Entries.open()).save("name", 5)
    assert found() == (5,)
    change_of(what, monkeypatch, library)
    assert found() is None


def test_an_entry_depends_on_jaxrls_own_files():
    assert {store.__file__, sys.modules["jaxrl"].__file__, np.__file__} <= {*store._module_files()}


def test_a_process_whose_modules_have_been_replaced_keeps_nothing(folder, library, monkeypatch):
    monkeypatch.setattr(store, "_began", lambda: library.stat().st_ctime_ns)
    Store(Entries.open()).save("name", 5)
    assert not any(folder.iterdir())


def test_the_entries_that_were_used_longest_ago_give_way(folder, monkeypatch):
    monkeypatch.setattr(entries, "_MOST_BYTES", 350)
    kept = Entries.open()
    for second, key in enumerate("abc"):
        kept.write(key, bytes(100))
        os.utime(kept._path(key), (second, second))
    kept.read("a")
    kept.write("d", bytes(100))
    assert [key for key in "abcd" if kept.read(key)] == ["a", "c", "d"]


def test_writers_at_the_same_time_never_show_a_mixture(folder):
    def write_and_read(number):
        Entries.open().write("key", bytes([number]) * 10**5)
        return set(Entries.open().read("key"))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert {len(values) for values in pool.map(write_and_read, range(40))} == {1}
    assert len([*folder.iterdir()]) == 1


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    assert Entries.open() and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o770)
    assert Entries.open() is None


def group_of(changes):
    (group,) = make_groups(members(load_config(BASE, changes)), ENVS)
    return group


@pytest.mark.parametrize(
    "change",
    [
        "env.id=Acrobot-v1 env.params=null",
        "env.max_episode_steps=7",
        "env.time_limit_is_terminal=true",
        "env.params.length=0.25",
        "env.frame_stack=2",
        "agent.double=true",
        "agent.batch_size=7",
        "agent.optimizer=sgd",
        "agent.gamma={unit:fraction,linear:{0:0.1,0.2:0.2,0.3:0.3,0.5:0.4,0.7:0.5,1:0.6}}",
        "network.hidden=[5]",
        "collect.num_envs=3",
        "stop.mean_return=5",
    ],
)
def test_another_structure_is_another_program(change):
    words = [word.replace(":", ": ") for word in change.split()]
    assert group_of(words).key != group_of([]).key


def test_another_seed_budget_or_setting_is_the_same_program():
    same = {"seed": 4, "stop.iterations": 9, "agent.gamma": 0.5, "env.params.gravity": 3.5}
    assert group_of(same | {"log.every_iterations": 2}).key == group_of({}).key


@pytest.mark.parametrize(
    ("value", "is_built_in"),
    [
        ({"id": "brax:ant", "kwargs": {"backend": "mjx", "sizes": [1, 2.5, None]}}, True),
        ({"wrappers": [{"id": "jaxrl.envs.wrappers:Any"}], "optimizer": "optax:adamw"}, True),
        ({"id": "mine.py:Env"}, False),
        ({"id": "my_package:Env"}, False),
        ({"id": "MNISTBandit-bsuite"}, False),
        ({"torso": print}, False),
        ({"kwargs": {"prices": np.ones(3)}}, False),
        ({"kwargs": {"xml": "models/ant.xml"}}, False),
        ({"kwargs": {"more": {"maze": "maze.txt"}}}, False),
        ({"kwargs": {"level": "${LEVEL}"}}, False),
    ],
)
def test_only_what_names_nothing_of_the_users_is_kept(tmp_path, monkeypatch, value, is_built_in):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maze.txt").touch()
    assert trust.is_built_in(value) == is_built_in


def test_a_process_that_has_imported_a_library_may_have_changed_it():
    import flax  # noqa: F401

    assert not trust.libraries_untouched()
