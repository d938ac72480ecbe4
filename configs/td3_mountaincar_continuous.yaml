env: {id: MountainCarContinuous-v0}
agent:
  name: td3
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  critic_learning_rate: 1e-3
  gamma: 0.999
  n_step: 10
  # Uniform actions seldom reach the goal. Noise this wide pushes at full force, which does.
  random_warmup: false
  exploration_noise: {unit: fraction, linear: {0: 10, 0.2: 10, 0.3: 1, 0.7: 0.2}}
  normalize_observations: true
  reward_scale: 0.1
  warmup_env_steps: 50_000
  replay_capacity: 300_000
  batch_size: 128
  env_steps_per_update: 16
  target_every_env_steps: 32
  target_tau: 0.02
network: {hidden: [64, 64]}
collect: {num_envs: 16}
stop: {env_steps: 300_000}
