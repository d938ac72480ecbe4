# Six settings of the epochs, in one compile. bench/epochs.py times each on its own.
env: {id: Pendulum-v1}
agent:
  name: ppo
  learning_rate: 5e-4
  gamma: 0.95
  entropy_coef: 0
  num_minibatches: 2
  normalize_observations: true
  normalize_rewards: true
collect: {num_envs: 2, steps_per_env: 200}
network: {hidden: [32, 32]}
stop: {iterations: 500}
num_seeds: 8
sweep:
  agent.epochs:
    - 5
    - 10
    - 20
    - 30
    - {unit: iterations, step: {0: 5, 100: 20}}
    - {unit: iterations, linear: {0: 5, 500: 30}}
