"""Whole stages of training against XLA: emulated on a CPU, and launched on a GPU."""

import dataclasses
import types

import jax
import numpy as np
import pytest

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.check.agreement import compare
from jaxrl.accel.cuda.check.trials import KernelTrial
from jaxrl.accel.cuda.kernels import nvrtc
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from tests.accel.cuda.reference import CAPABILITIES, launches, most_spilled, own_source
from tests.probes import config_for

needs_nvrtc = pytest.mark.skipif(bool(nvrtc.obstacle()), reason="NVRTC is only for Linux")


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


def random_case(seed, wide):
    """A config, and the device to lay its kernels out for.

    Six seeds in a row cover each depth, head, agent, activation and size of shared memory.
    """
    random = np.random.default_rng(seed)

    def between(low, high):
        return int(random.integers(low, high + 1))

    def coin():
        return bool(random.integers(2))

    name, depth = ("ppo", "ppo", "pqn")[seed % 3], 1 + seed // 2 % 3
    continuous = seed % 3 == 1
    choices = between(1, 12) if continuous else [between(2, 5) for _ in range(between(1, 2))]
    cells, widths = (between(65, 300), (40, 256)) if wide else (between(1, 40), (3, 64))
    env = {"cells": cells, "choices": choices, "masked": not continuous and seed % 2 == 0}
    envs, steps = between(1, 40), between(2, 14)
    split = {"minibatch_size": between(3, 300)} if coin() else {"num_minibatches": between(1, 2)}
    config = {
        "env": {"id": "tests.accel.cuda.envs:Cells", "kwargs": env, "log_info": ["cell"]},
        "agent": {"name": name, "epochs": 2, "normalize_observations": coin(), **split},
        "network": {
            "hidden": [between(*widths) for _ in range(depth)],
            "activation": ("tanh", "relu")[seed % 2],
            "layer_norm": name == "pqn" or seed % 6 == 1,
            "shared": seed % 6 == 3,
        },
        "collect": {"num_envs": envs, "steps_per_env": steps},
        "stop": {"env_steps": envs * steps - between(0, 1)},
    }
    kib = list(CAPABILITIES)[(seed + seed // 3) % 3]
    return load_config(config), kernels.TargetGPU(shared_bytes=kib * 1024, members=1000)


def trial_of(config, stages, gpu):
    (group,) = make_groups(members(config), EnvCache())
    platform = jax.default_backend()
    if platform != "cpu":
        most = kernels.TargetGPU.of(jax.devices()[0]).shared_bytes
        gpu = dataclasses.replace(gpu, shared_bytes=min(gpu.shared_bytes, most))
    return KernelTrial(group, stages[0], platform, stages, gpu)


def error(trial):
    """The relative error that most cases stay within. The kernel must pass its check."""
    sides = (traced.lower().compile() for traced in (trial.traced, trial.reference))
    found = compare(trial.calls(*sides))
    assert found.failure is None
    return found.error


@pytest.mark.usefixtures("fused_multiply_adds")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough
def test_the_kernels_agree_with_xla_on_random_shapes_and_compile_for_a_gpu(seed):
    wide = seed in (0, 4, 5)
    config, gpu = random_case(seed, wide)
    trials = [trial_of(config, stages, gpu) for stages in (["rollout"], ["update", "values"])]
    assert error(trials[0]) < 2e-3
    assert error(trials[1]) < 2e-2
    names = {launch.name for trial in trials for launch in launches(trial.traced)}
    if wide:
        assert names == {"wide_rollout", "wide_values", "recurrence", "wide_gradient", "gather"}
    else:
        assert names == {"rollout", "values", "recurrence", "update"}
    for trial in trials if seed in (1, 5) else ():  # these have a layer norm, and the most code
        assert most_spilled(trial.traced, gpu.shared_bytes // 1024) < 1024


def recurrent_case(seed):
    """A random case with a core. Even seeds have an LSTM in each of two towers, odd ones a GRU."""
    config, gpu = random_case(seed, wide=False)
    random = np.random.default_rng([seed, 1])
    network = {
        "core": ("lstm", "gru")[seed % 2],
        "core_size": int(random.integers(3, 129)),
        "hidden": config.network.hidden[: seed % 3],
        "head_hidden": random.integers(3, 100, seed // 2 % 2).tolist(),
        "shared": seed % 2 == 1,
    }
    split = {"minibatch_size": None, "num_minibatches": 1}
    changes = {
        "network": network,
        "agent": {"sequence_length": int(random.integers(2, 6)), **split},
    }
    return load_config(config, changes), gpu


@pytest.mark.usefixtures("fused_multiply_adds")
@pytest.mark.parametrize("seed", [10])
@pytest.mark.thorough
def test_the_recurrent_kernels_agree_with_xla_on_random_shapes(seed):
    config, gpu = recurrent_case(seed)
    trials = [trial_of(config, [stage], gpu) for stage in ("rollout", "values", "core")]
    for trial, tolerance in zip(trials, (2e-3, 2e-3, 2e-2), strict=True):
        assert error(trial) < tolerance
    assert most_spilled(trials[0].traced, gpu.shared_bytes // 1024) <= 32


@pytest.mark.parametrize(("kib", "processors"), [(99, 1), (227, 3)])
def test_the_largest_narrow_network_fits_each_gpu_in_one_block_or_spread(kib, processors):
    changes = {"network.hidden": [64] * 3, "agent.num_minibatches": 1}
    config = load_config("ppo_cartpole", {**changes, "collect.num_envs": 5})
    trial = trial_of(config, ["update"], kernels.TargetGPU("GPU", kib * 1024, processors))
    ((name, blocks),) = {(launch.name, launch.blocks) for launch in launches(trial.traced)}
    assert (name, blocks) == (("update", 1) if processors == 1 else ("gradient", 3))
    assert error(trial) < 3e-3


def test_a_squashed_policy_with_a_steered_learning_rate_agrees_with_xla_step_by_step():
    agent = {"squash": True, "state_dependent_std": True, "adaptive_kl": 0.01}
    config = config_for("ppo", {"env": {"id": "Pendulum-v1", "params": None}, "agent": agent})
    gpu = kernels.TargetGPU(members=1000)
    acting, learning = (trial_of(config, [stage], gpu) for stage in ("rollout", "update"))
    assert {launch.name for launch in launches(learning.traced)} == {"gradient"}
    assert error(acting) < 2e-3
    assert error(learning) < 2e-2


@needs_nvrtc
def test_cartpoles_kernels_stay_in_their_registers_on_an_h100():
    for stages in (["rollout"], ["update", "values"]):
        trial = trial_of(load_config("ppo_cartpole"), stages, kernels.TargetGPU())
        assert most_spilled(trial.traced) <= 32


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"network.hidden": [257]}, "layers of up to 256 units, not 257"),
        ({"env.kwargs.cells": 2049}, "observations of up to 2048 numbers, not 2049"),
        ({"env.kwargs.choices": 65}, "up to 128 outputs from a tower, not 130"),
        ({"network.head_hidden": [8]}, "an MLP with no core and no network.head_hidden"),
        ({"network.dtype": "bfloat16"}, "its own precision, not bfloat16"),
        ({"network.critic_hidden": [8]}, "towers of one size that read every input"),
        ({"network.hidden": [256] * 6}, r"about 1\d\d KiB of shared memory, and GPU has 99"),
    ],
)
def test_what_does_not_fit_is_declined_with_the_reason(changes, reason):
    config = load_config("ppo_cartpole", {"env.id": "tests.accel.cuda.envs:Cells", **changes})
    with pytest.raises(kernels.Unsupported, match=reason):
        _ = trial_of(config, ["update"], kernels.TargetGPU("GPU", 99 * 1024)).traced


@pytest.mark.parametrize(
    ("platform", "kind", "capability"),
    [("gpu", "Tesla T4", "7.5"), ("gpu", "MI300X", "gfx942"), ("tpu", "TPU v5", "")],
)
def test_other_devices_are_declined_by_name(platform, kind, capability):
    device = types.SimpleNamespace(platform=platform, device_kind=kind)
    device.compute_capability = capability
    with pytest.raises(kernels.Unsupported, match=f"this device is {kind}"):
        kernels.TargetGPU.of(device)
