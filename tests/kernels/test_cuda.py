"""The CUDA kernels' own source against XLA: emulated on a CPU, and launched on a GPU."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxrl import kernels
from jaxrl.build.groups import EnvCache, make_groups
from jaxrl.build.trials import KernelTrial
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.kernels.cuda import nvrtc
from tests.kernels.reference import launches, own_source, plain

needs_nvrtc = pytest.mark.skipif(bool(nvrtc.obstacle()), reason="NVRTC is only for Linux")
CAPABILITIES = {227: "90", 163: "80", 99: "89"}  # by KiB of shared memory


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU might hang")
def test_the_emulator_shows_a_missing_barrier_and_refuses_one_that_some_warps_skip(monkeypatch):
    def swapped(between):
        source = f"""INLINE void run(const Buffers& b) {{
          float* cells = (float*)shared_memory;
          cells[threadIdx.x] = b.x[threadIdx.x];
          {between};
          b.y[threadIdx.x] = cells[threadIdx.x ^ 32];
        }}"""
        kernel = own_source(monkeypatch, source)
        kernel.inputs(x=np.arange(64, dtype=np.float32))
        y = kernel.output("y", (64,))
        kernel.launch(1, 64, 256)
        return np.asarray(y())

    assert swapped("__syncthreads()").tolist() == [i ^ 32 for i in range(64)]
    assert np.isnan(swapped("")[:32]).all()
    with pytest.raises(jax.errors.JaxRuntimeError, match="only some warps reach a barrier"):
        swapped("if (threadIdx.x < 32) __syncthreads()")


def random_case(seed):
    """A config, and the device to lay its kernels out for. Six seeds in a row cover each depth,
    head, agent, activation and size of shared memory."""
    random = np.random.default_rng(seed)

    def between(low, high):
        return int(random.integers(low, high + 1))

    def coin():
        return bool(random.integers(2))

    name, depth = ("ppo", "ppo", "pqn")[seed % 3], 1 + seed // 2 % 3
    continuous = seed % 3 == 1
    choices = between(1, 12) if continuous else [between(2, 5) for _ in range(between(1, 2))]
    env = {"cells": between(1, 40), "choices": choices, "masked": not continuous and seed % 2 == 0}
    envs, steps = between(1, 40), between(2, 14)
    split = {"minibatch_size": between(3, 300)} if coin() else {"num_minibatches": between(1, 2)}
    config = {
        "env": {"id": "tests.kernels.envs:Cells", "kwargs": env, "log_info": ["cell"]},
        "agent": {"name": name, "epochs": 2, "normalize_observations": coin(), **split},
        "network": {
            "hidden": [between(3, 64) for _ in range(depth)],
            "activation": ("tanh", "relu")[seed % 2],
            "layer_norm": name == "pqn" or seed % 6 == 1,
            "shared": seed % 6 == 3,
        },
        "collect": {"num_envs": envs, "steps_per_env": steps},
        "stop": {"env_steps": envs * steps - between(0, 1)},
    }
    kib = list(CAPABILITIES)[(seed + seed // 3) % 3]
    return load_config(config), kernels.Target(shared_bytes=kib * 1024, members=1000)


def trial_of(config, stages, target):
    (group,) = make_groups(members(config), EnvCache())
    platform, fuse = jax.default_backend(), dict.fromkeys(stages, "CUDA")
    if platform != "cpu":
        most = kernels.Target.of(jax.devices()[0]).shared_bytes
        target = dataclasses.replace(target, shared_bytes=min(target.shared_bytes, most))
    return KernelTrial(group, stages[0], platform, fuse, target)


def errors(trial):
    """The relative error of each of a trial's results."""
    inputs = next(trial.inputs())
    found, expected = (t.traced.lower().compile()(*inputs) for t in (trial, trial.on_xla()))

    def error(*sides):
        a, b = (np.hstack([np.ravel(x) for x in jax.tree.leaves(plain(side))]) for side in sides)
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    return list(map(error, found, expected))


@pytest.mark.parametrize("seed", range(6))
def test_the_kernels_agree_with_xla_on_random_shapes_and_compile_for_a_gpu(seed):
    config, target = random_case(seed)
    trials = [trial_of(config, stages, target) for stages in (["rollout"], ["update", "values"])]
    assert max(errors(trials[0])) < 2e-3
    assert max(errors(trials[1])) < 2e-2
    found = set.union(*(launches(trial.traced) for trial in trials))
    assert {launch.name for launch in found} == {"rollout", "values", "recurrence", "update"}
    for launch in found if not nvrtc.obstacle() else ():
        assert launch.shared_bytes <= target.shared_bytes
        assert nvrtc.usage(launch.code, CAPABILITIES[target.shared_bytes // 1024]).registers > 0


@pytest.mark.parametrize(("kib", "processors"), [(99, 1), (163, 1), (227, 3)])
def test_the_widest_network_fits_each_gpu_in_one_block_or_spread(kib, processors):
    changes = {"network.hidden": [64] * 3, "agent.num_minibatches": 1}
    config = load_config("ppo_cartpole", {**changes, "collect.num_envs": 5})
    trial = trial_of(config, ["update"], kernels.Target("GPU", kib * 1024, processors))
    ((name, blocks),) = {(launch.name, launch.blocks) for launch in launches(trial.traced)}
    assert (name, blocks) == (("update", 1) if processors == 1 else ("gradient", 3))
    assert max(errors(trial)) < 3e-3
    if not nvrtc.obstacle():
        assert nvrtc.usage(launches(trial.traced).pop().code, CAPABILITIES[kib]).registers > 0


@needs_nvrtc
def test_cartpoles_kernels_stay_in_their_registers_on_an_h100():
    trial = functools.partial(trial_of, load_config("ppo_cartpole"), target=kernels.Target())
    found = launches(trial(["rollout"]).traced) | launches(trial(["update", "values"]).traced)
    assert len(found) == 4
    assert max(nvrtc.usage(launch.code).spilled_bytes for launch in found) <= 32


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"network.hidden": [65]}, "hidden layers of up to 64 units, not 65"),
        ({"network.hidden": [8] * 4}, "1 to 3 hidden layers, not 4"),
        ({"env.kwargs.cells": 65}, "observations of up to 64 numbers, not 65"),
        ({"env.kwargs.choices": 17}, "up to 32 outputs from a tower, not 34"),
        (
            {"network.hidden": [64] * 3, "env.kwargs.cells": 64},
            r"about 1\d\d KiB of shared memory, and GPU has 99",
        ),
    ],
)
def test_what_does_not_fit_is_declined_with_the_reason(changes, reason):
    config = load_config("ppo_cartpole", {"env.id": "tests.kernels.envs:Cells", **changes})
    with pytest.raises(kernels.Unsupported, match=reason):
        _ = trial_of(config, ["update"], kernels.Target("GPU", 99 * 1024)).traced
