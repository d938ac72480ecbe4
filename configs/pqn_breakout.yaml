env: {id: Breakout-MinAtar}
agent:
  name: pqn
  learning_rate: {unit: fraction, linear: {0: 5e-4, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.1: 0.05}}
  num_minibatches: 32
  epochs: 2
network: {hidden: [128, 128]}
collect: {num_envs: 128, steps_per_env: 32}
stop: {env_steps: 10_000_000}
