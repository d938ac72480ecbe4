env: {id: Acrobot-v1}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.1: 0.05}}
  replay_capacity: 50_000
  env_steps_per_update: 8
  n_step: 3
  loss: huber
  normalize_observations: true
network: {hidden: [64, 64]}
collect: {num_envs: 8}
stop: {env_steps: 400_000}
