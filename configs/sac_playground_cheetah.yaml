# Playground's settings for its control suite. They are meant for a GPU, and have not been run.
env: {id: "playground:CheetahRun"}
agent:
  name: sac
  learning_rate: 1e-3
  batch_size: 512
  replay_capacity: 4_194_304
  warmup_env_steps: 8192
  env_steps_per_update: 16
  target_every_env_steps: 16
  actor_every_updates: 1
  target_entropy: -3
  normalize_observations: true
network: {layer_norm: true}
collect: {num_envs: 128}
stop: {env_steps: 10_000_000}
