extends: dqn_acrobot
agent: {distribution: quantile, num_atoms: 10}
stop: {env_steps: 500_000}
