env: {id: jaxmarl:MPE_simple_spread_v3}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 2e-3, 1: 0}}
  gamma: 0.9
  epochs: 2
  num_minibatches: 8
  normalize_observations: true
collect: {num_envs: 128, steps_per_env: 32}
stop: {env_steps: 2_000_000}
