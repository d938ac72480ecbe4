# A poor start (the rate is far too low and the horizon too short), and a search that mends it.
env: {id: Acrobot-v1}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 1e-5, 1: 0}}
  gamma: 0.8
  entropy_coef: 0.1
  normalize_observations: true
  normalize_rewards: true
collect: {num_envs: 16, steps_per_env: 64}
stop: {env_steps: 400_000}
tune:
  space:
    agent.learning_rate: {low: 1e-5, high: 3e-2, log: true}
    agent.gamma: [0.8, 0.95, 0.99, 0.995]
    agent.entropy_coef: {low: 1e-4, high: 0.1, log: true}
  trials: 24
  trials_per_round: 8
  seeds: 2
