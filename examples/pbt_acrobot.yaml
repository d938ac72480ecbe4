extends: ppo_acrobot
stop: {env_steps: 200_000}
num_seeds: 8
pbt:
  every_iterations: 10
  space:
    agent.learning_rate: {low: 1e-5, high: 3e-2, log: true}
    agent.entropy_coef: {low: 1e-4, high: 0.3, log: true}
