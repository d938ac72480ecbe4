env: {id: CartPole-v1}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  # With one-step targets and a short replay, about a third of the seeds forget what they learnt.
  n_step: 5
  replay_capacity: 500_000
network: {hidden: [64, 64]}
collect: {num_envs: 10}
stop: {env_steps: 500_000}
