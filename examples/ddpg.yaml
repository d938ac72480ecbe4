# DDPG from ddpg.py on Pendulum, with small networks.
env:
  id: Pendulum-v1
agent:
  name: ddpg.py:DDPG
  learning_rate: 1e-3
  gamma: 0.98
  warmup_env_steps: 1000
  replay_capacity: 30_000
  target_tau: 0.01
network:
  hidden: [64, 64]
stop:
  env_steps: 20_000
