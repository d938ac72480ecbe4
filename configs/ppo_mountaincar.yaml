env: {id: MountainCar-v0}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 3e-3, 1: 0}}
  gae_lambda: 0.98
  num_minibatches: 2
  normalize_observations: true
  normalize_rewards: true
collect: {num_envs: 16, steps_per_env: 16}
stop: {env_steps: 1_000_000}
