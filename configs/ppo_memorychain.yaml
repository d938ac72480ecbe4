env: {id: MemoryChain-bsuite, params: {memory_length: 20}}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 3e-3, 1: 0}}
  sequence_length: 42
network: {hidden: [32], core: gru, core_size: 32}
collect: {num_envs: 32, steps_per_env: 42}
stop: {env_steps: 300_000}
