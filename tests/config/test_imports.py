"""The user's files are imported as they are at the start of a run, each with its own neighbours."""

import importlib
import sys

import pytest

from jaxrl.config import imports
from jaxrl.config.names import resolve
from jaxrl.config.sources import part_of_script
from jaxrl.config.uses import uses_of
from jaxrl.envs.python import pickling
from tests.projects import isolated, write  # noqa: F401

ENV = """
from rewards import Reward
def early(): return Reward().pay()
def late():
    import shared.prices
    return shared.prices.PRICE
"""
REWARDS = "from shared.prices import PRICE\nclass Reward:\n    def pay(self): return PRICE\n"


def project(folder, price):
    files = {"env.py": ENV, "rewards.py": REWARDS, "shared/prices.py": f"PRICE = {price}"}
    return write(folder, files | {"unused.py": ""})


def call(name):
    return resolve(str(name), "env.id")()


@pytest.mark.parametrize("name", ["env.py:early", "env:early", "env:late"])
def test_a_new_run_takes_an_edit_and_one_under_way_does_not(tmp_path, monkeypatch, name):
    monkeypatch.chdir(project(tmp_path, 1))
    assert call(name) == 1
    project(tmp_path, 5)  # the same length within the same second, which bytecode would miss
    with imports.held():
        imports.renew()
        assert call(name) == 1
    imports.renew()
    first = resolve(name, "env.id")
    imports.renew()
    assert first() == 5 and resolve(name, "env.id") is first


@pytest.mark.parametrize("function", ["early", "late"])
def test_two_projects_each_get_their_own_modules(tmp_path, monkeypatch, function):
    folders = [project(tmp_path / f"v{price}", price) for price in (1, 5)]
    assert [call(f"{each}/env.py:{function}") for each in folders * 2] == [1, 5, 1, 5]
    for folder, price in zip(folders, (1, 5), strict=True):
        monkeypatch.chdir(folder)
        assert call(f"env:{function}") == price


def test_a_pickle_takes_the_classes_of_the_project_that_loads_it(tmp_path):
    names = [f"{project(tmp_path / f'v{price}', price)}/env.py:early" for price in (1, 5)]
    modules = [sys.modules[resolve(name, "env.id").__module__] for name in names]
    for data in [pickling.dumps((module.Reward(), module.early)) for module in modules]:
        loaded = [pickling.loads(data, [module]) for module in modules]
        assert [(reward.pay(), early()) for reward, early in loaded] == [(1, 1), (5, 5)]


def test_a_module_that_the_user_has_imported_is_shared_and_can_be_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(project(tmp_path, 1))
    rewards = importlib.import_module("rewards")
    rewards.PRICE = 2
    assert call(tmp_path / "env.py:early") == 2
    write(tmp_path, {"rewards.py": REWARDS + "PRICE = 3"})
    assert importlib.reload(rewards).PRICE == 3 == call(tmp_path / "env.py:early")


def test_all_own_files_are_found_and_no_library(tmp_path, monkeypatch):
    net = "import importlib, numpy\nfrom . import layers\nN = importlib.import_module('x' + 'y')"
    files = {"lab/__init__.py": "", "lab/net.py": net, "lab/layers.py": "", "xy.py": ""}
    monkeypatch.chdir(write(project(tmp_path, 1), files))
    names = {"env.id": f"{tmp_path}/env.py:late", "network.torso": "lab.net:N"}
    for key, name in names.items():
        resolve(name, key)
    uses = uses_of([names | {"agent.optimizer": "optax:sgd", "env.kwargs.text": "unused:x"}])
    assert {k: [str(x.relative_to(tmp_path)) for x in use.texts] for k, use in uses.items()} == {
        "env.id late 1": ["env.py", "rewards.py", "shared/prices.py"],
        "network.torso N 1": ["lab/net.py", "lab/__init__.py", "lab/layers.py", "xy.py"],
    }


def test_of_a_script_only_what_the_env_needs_counts():
    script = "import a, b\nPAY = 1\nBUDGET = 9\nclass Env:\n    pay = PAY * a.x\ntrain(Env, BUDGET)"
    part = part_of_script(script.encode(), ["Env"])
    assert part == b"import a, b\nPAY = 1\nclass Env:\n    pay = PAY * a.x"
