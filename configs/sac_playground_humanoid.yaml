# The recipe of sac_halfcheetah_fast at FlashSAC's width. It is meant for a GPU, and has not been run.
env: {id: "playground:HumanoidRun"}
agent:
  name: sac
  learning_rate: {unit: fraction, linear: {0: 3e-4, 1: 1.5e-4}}
  critic_learning_rate: {unit: fraction, linear: {0: 3e-4, 1: 1.5e-4}}
  distribution: categorical
  normalize_rewards: true
  initial_entropy_coef: 0.01
  target_entropy: -10
  target_tau: 0.01
  hold_noise_steps: 16
  batch_size: 2048
  replay_capacity: 4_194_304
  warmup_env_steps: 10_240
  env_steps_per_update: 512
  target_every_env_steps: 512
network:
  torso: residual
  kwargs: {blocks: 2, norm: batch, width: 128, critic_width: 256}
collect: {num_envs: 1024}
stop: {env_steps: 50_000_000}
