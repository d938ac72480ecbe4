env: {id: SpaceInvaders-MinAtar}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 3e-3, 1: 0}}
  gae_lambda: 0.9
  num_minibatches: 8
  normalize_rewards: true
network: {activation: relu}
collect: {num_envs: 64, steps_per_env: 128}
stop: {env_steps: 10_000_000}
