env:
  id: CartPole-v1
  kwargs: {}
  params: {}
  max_episode_steps: null
  time_limit_is_terminal: false
  wrappers: []
  log_info: []
  use_action_mask: true
  workers: 0
agent:
  gamma: 0.99
  normalize_observations: true
  reward_scale: 1.0
  sequence_length: 2
  name: dqn
network:
  torso: mlp
  kwargs: {}
  hidden: [2]
  channels: null
  kernel_sizes: null
  strides: null
  core: gru
  core_size: 2
  head_hidden: []
  shared: null
collect:
  num_envs: 2
  steps_per_env: 10
  episodes_per_env: null
stop:
  iterations: null
  env_steps: 40
  episodes: null
  mean_return: null
  seconds: null
schedule_budget:
  iterations: null
  env_steps: null
init_from: null
seed: 0
num_seeds: 1
sweep:
  agent:
  - name: dqn
    warmup_env_steps: 0
    replay_capacity: 16
    batch_size: 4
    prioritized: true
  - name: ppo
    normalize_rewards: true
  - name: pqn
evaluate:
  episodes: 2
  every_iterations: null
log:
  every_iterations: null
  tensorboard: false
  wandb: null
checkpoint:
  every_seconds: 300.0
  every_iterations: null
  keep: 1
runtime:
  kernels: auto
  devices: 1
  env_shards: 1
  members_per_batch: null
  compile_cache: true
  distributed: null
tune: null
pbt: null
