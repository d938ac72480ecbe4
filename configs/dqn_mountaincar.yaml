env: {id: MountainCar-v0}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 4e-3, 1: 0}}
  # Random actions never reach the flag. Greedy ones do, as unvisited states keep their high values.
  epsilon: {unit: env_steps, linear: {0: 1, 20_000: 0.02}}
  warmup_env_steps: 2000
  batch_size: 64
  env_steps_per_update: 8
  target_every_env_steps: 1000
  n_step: 4
  normalize_observations: true
network: {hidden: [64, 64], layer_norm: true}
collect: {num_envs: 8}
stop: {env_steps: 500_000}
