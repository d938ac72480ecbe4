env: {id: pgx:tic_tac_toe}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 2e-3, 1: 0}}
  entropy_coef: 0.8  # so that self-play also meets the positions that a poor opponent leads to
  gamma: 1
  epochs: 2
network: {hidden: [128, 128], activation: relu}
collect: {num_envs: 256, steps_per_env: 16}
stop: {env_steps: 2_000_000}
evaluate: {episodes: 4000}
