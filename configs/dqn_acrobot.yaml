env: {id: Acrobot-v1}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 2e-3, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.1: 0.1, 1: 0.02}}
  replay_capacity: 100_000
  env_steps_per_update: 8
  target_every_env_steps: 1000
  n_step: 3
  normalize_observations: true
  reward_scale: 0.1
  max_grad_norm: 10
network: {hidden: [64, 64], layer_norm: true} # the norm is worth about 10 points
collect: {num_envs: 16}
stop: {env_steps: 1_000_000}
