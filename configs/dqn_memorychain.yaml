env: {id: MemoryChain-bsuite, params: {memory_length: 20}}
agent:
  name: dqn
  learning_rate: {unit: fraction, linear: {0: 3e-3, 1: 0}}
  sequence_length: 32
  batch_size: 256
  env_steps_per_update: 40
  warmup_env_steps: 2000
network: {hidden: [32], core: gru, core_size: 32}
collect: {num_envs: 40}
stop: {env_steps: 210_000}
