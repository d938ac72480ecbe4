# CleanRL's settings for Atari. It needs the atari extra. For another game, change env.id.
env: {id: "atari:Pong"}
agent:
  name: dqn
  learning_rate: 1e-4
  epsilon: {unit: fraction, linear: {0: 1, 0.1: 0.01}}
  replay_capacity: 1_000_000
  batch_size: 32
  warmup_env_steps: 80_000
  env_steps_per_update: 4
  target_every_env_steps: 1000
collect: {num_envs: 1, steps_per_env: 4}
stop: {env_steps: 10_000_000}
evaluate: {episodes: 16}
