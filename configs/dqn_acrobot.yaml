env: {id: Acrobot-v1}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 5e-3, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.05: 0.1, 1: 0.01}}
  replay_capacity: 50_000
  env_steps_per_update: 16
  target_every_env_steps: 1000
  double: true
  n_step: 3
  loss: huber
  normalize_observations: true
network: {hidden: [64, 64]}
collect: {num_envs: 16}
stop: {env_steps: 1_000_000}
