env: {id: pgx:kuhn_poker}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  entropy_coef: 0.2  # with much less, self-play goes round in circles
  gamma: 1
  epochs: 1
  num_minibatches: 8
network: {hidden: [32, 32]}
collect: {num_envs: 256, steps_per_env: 16}
stop: {env_steps: 3_000_000}
evaluate: {episodes: 4000, greedy: false}
