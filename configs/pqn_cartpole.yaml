env: {id: CartPole-v1}
agent:
  name: pqn
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.2: 0.2}}
  q_lambda: 0.95
  reward_scale: 0.1
  num_minibatches: 16
network: {hidden: [64, 64]}
collect: {num_envs: 32, steps_per_env: 64}
stop: {env_steps: 500_000}
