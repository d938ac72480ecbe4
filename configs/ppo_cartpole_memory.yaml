# CartPole without its two velocities, which the agent must work out from what it saw before.
env:
  id: CartPole-v1
  wrappers: [{id: "jaxrl.envs.wrappers:KeepObservations", kwargs: {indices: [0, 2]}}]
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 3e-3, 1: 0}}
  gamma: 0.98
  gae_lambda: 0.9
  entropy_coef: 0
  sequence_length: 8
  normalize_observations: true
  normalize_rewards: true
network: {hidden: [32], core: gru, core_size: 32}
collect: {num_envs: 16, steps_per_env: 32}
stop: {env_steps: 300_000}
