extends: dqn_cartpole
agent: {distribution: categorical, num_atoms: 51, value_range: [0, 100]}
