# Needs MuJoCo: pip install "gymnasium[mujoco]"
env: {id: "gymnasium:HalfCheetah-v5"}
agent:
  name: sac
  learning_rate: {unit: fraction, linear: {0: 1e-3, 0.6: 1e-3, 1: 1e-4}}
  critic_learning_rate: {unit: fraction, linear: {0: 1e-3, 0.6: 1e-3, 1: 1e-4}}
  normalize_observations: true
  # This makes a quarter of the usual training work, so that a CPU can run it.
  batch_size: 128
  env_steps_per_update: 2
collect: {num_envs: 4}
stop: {env_steps: 1_000_000}
