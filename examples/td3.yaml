# TD3 from td3.py on Pendulum, with small networks: a return of about -150 in under a minute.
env:
  id: Pendulum-v1
agent:
  name: td3.py:TD3
  learning_rate: 1e-3
  critic_learning_rate: 1e-3
  gamma: 0.98
  exploration_noise: {unit: env_steps, step: {0: 1, 1000: 0.1}}
  warmup_env_steps: 1000
  replay_capacity: 30_000
  batch_size: 128
  target_tau: 0.01
network:
  hidden: [64, 64]
stop:
  env_steps: 30_000
