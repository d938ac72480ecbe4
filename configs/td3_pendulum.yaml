env: {id: Pendulum-v1}
agent:
  name: td3
  learning_rate: 1e-3
  critic_learning_rate: 1e-3
  gamma: 0.98
  warmup_env_steps: 1000
  replay_capacity: 20_000
  batch_size: 128
  target_tau: 0.02
network: {hidden: [64, 64]}
stop: {env_steps: 20_000}
