env: {id: CartPole-v1}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  replay_capacity: 50_000
network: {hidden: [64, 64]}
collect: {num_envs: 10}
stop: {env_steps: 500_000}
