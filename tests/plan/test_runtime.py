"""How a command sets JAX up: its devices, its share of a node's GPUs, and its compile cache."""

import json
import os
import subprocess
import sys

import pytest

from jaxrl.plan import cluster
from tests.run.helpers import ROOT

FOUR = {"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def slurm(tasks, rank):
    return FOUR | {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": rank}


@pytest.mark.parametrize(
    ("variables", "ids", "is_noted"),
    [
        (slurm("1(x2)", "0"), [0, 1, 2, 3], False),
        (slurm("2(x3)", "1"), [2, 3], False),
        (slurm("4", "3"), [3], False),
        (slurm("3", "2"), [2], True),
        (slurm("4", "3") | {"CUDA_VISIBLE_DEVICES": "3"}, [0], False),
        (slurm("1", "0") | {"JAX_LOCAL_DEVICE_IDS": "2"}, None, False),
        (FOUR | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, [2, 3], 0),
        (FOUR, None, False),
    ],
)
def test_the_tasks_of_a_node_divide_all_its_gpus(monkeypatch, variables, ids, is_noted):
    monkeypatch.setattr(os, "environ", variables)
    share = cluster.own_gpus()
    assert (share.ids, bool(share.note)) == (ids, is_noted)


def run(tmp_path, *arguments, **variables):
    """Run Python as a user who has chosen neither a cache nor a number of devices."""
    chosen = ("JAX_COMPILATION_CACHE_DIR", "JAX_NUM_CPU_DEVICES")
    own = {name: value for name, value in os.environ.items() if name not in chosen}
    own |= {"XDG_CACHE_HOME": str(tmp_path), **variables}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=own, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_compile_cache_heals_and_keeps_to_its_limit(tmp_path):
    script = """if True:
        import sys, jax
        from jaxrl.kept import compile_cache
        compile_cache.use(True)
        print(jax.config.values["jax_compilation_cache_max_size"])
        for size in range(int(sys.argv[1])):
            jax.jit(lambda: jax.lax.iota(int, size + 1))()
    """
    assert run(tmp_path, "-c", script, "1").stdout.split() == [str(2**30)]
    (entry,) = (tmp_path / "jaxrl").glob("*-cache")
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[:20])
    assert run(tmp_path, "-c", script, "1").stderr == ""
    assert entry.stat().st_size > size / 2
    run(tmp_path, "-c", script, "8", JAX_COMPILATION_CACHE_MAX_SIZE=str(3 * size))
    assert 0 < sum(x.stat().st_size for x in entry.parent.glob("*-cache")) <= 3 * size


def test_an_array_at_the_top_of_a_users_agent_does_not_cost_the_run_its_devices(tmp_path):
    agent = tmp_path / "agent.py"
    agent.write_text("from tests.extend.agents import Reinforce\nimport jax\njax.numpy.ones(3)")
    keys = [f"agent={{name: '{agent}:Reinforce'}}", "num_seeds=3", "runtime.devices=3"]
    (tmp_path / "c.yaml").write_text("{env: {id: CartPole-v1}, stop: {iterations: 1}}")
    done = run(tmp_path, "-m", "jaxrl", "explain", str(tmp_path / "c.yaml"), *keys, "--json")
    assert json.loads(done.stdout)["devices"] == 3
