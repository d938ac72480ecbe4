extends: dqn_acrobot
agent: {distribution: quantile, num_atoms: 25, reward_scale: 0.3, n_step: 2, double: true}
stop: {env_steps: 500_000}
