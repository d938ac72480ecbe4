# Needs MuJoCo: pip install "gymnasium[mujoco]"
env: {id: "gymnasium:HalfCheetah-v5"}
agent:
  name: sac
  learning_rate: {unit: fraction, linear: {0: 6e-4, 1: 1.5e-4}}
  critic_learning_rate: {unit: fraction, linear: {0: 6e-4, 1: 1.5e-4}}
  distribution: categorical
  normalize_rewards: true
  initial_entropy_coef: 0.01
  target_entropy: -3
  target_tau: 0.01
  batch_size: 128
  # A long random warm-up guards against the local optimum of running on its back.
  warmup_env_steps: 10_000
network:
  torso: residual
  kwargs: {blocks: 2, norm: batch, width: 64, critic_width: 128, expansion: 2}
stop: {env_steps: 100_000}
