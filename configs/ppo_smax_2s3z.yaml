# JaxMARL's settings for MAPPO on SMAX. They are meant for a GPU, and have not been run in full.
env:
  id: jaxmarl:HeuristicEnemySMAX
  kwargs: {map_name: 2s3z}
  log_info: [won]
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 2e-3, 1: 0}}
  entropy_coef: 0
  sequence_length: 128
network: {hidden: [128], core: gru, core_size: 128, critic_inputs: [world_state]}
collect: {num_envs: 128, steps_per_env: 128}
stop: {env_steps: 10_000_000}
evaluate: {episodes: 1000}
