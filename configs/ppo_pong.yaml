# CleanRL's settings for Atari. It needs the atari extra. For another game, change env.id.
env: {id: "atari:Pong"}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 2.5e-4, 1: 0}}
  clip_range: 0.1
  num_minibatches: 4
  epochs: 4
collect: {num_envs: 8, steps_per_env: 128}
stop: {env_steps: 10_000_000}
evaluate: {episodes: 16}
