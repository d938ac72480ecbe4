extends: dqn_acrobot
agent: {distribution: categorical, num_atoms: 51, value_range: [-10, 0]}
stop: {env_steps: 500_000}
