env:
  id: jaxmarl:HeuristicEnemySMAX
  kwargs: {map_name: 3m}
  log_info: [won]
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 2e-3, 1: 0}}
  entropy_coef: 0.02
  epochs: 2
  num_minibatches: 8
network: {critic_inputs: [world_state]}
collect: {num_envs: 128, steps_per_env: 32}
stop: {env_steps: 10_000_000}
evaluate: {episodes: 1000}
