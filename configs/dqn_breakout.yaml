env: {id: Breakout-MinAtar}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.1: 0.05}}
  replay_capacity: 100_000
  env_steps_per_update: 16
  target_every_env_steps: 4000
  n_step: 3
network: {hidden: [128, 128]}
collect: {num_envs: 32}
stop: {env_steps: 1_000_000}
