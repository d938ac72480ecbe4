env: {id: Pendulum-v1}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 2e-3, 1: 0}}
  gamma: 0.95
  entropy_coef: 0
  num_minibatches: 16
  normalize_observations: true
  normalize_rewards: true
collect: {num_envs: 16, steps_per_env: 128}
stop: {env_steps: 500_000}
