extends: dqn_cartpole
agent:
  distribution: quantile
  num_atoms: 10
  reward_scale: 0.1
