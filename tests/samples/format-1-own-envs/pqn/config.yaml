env:
  id: ../envs.py:Cells
  kwargs:
    shape: [3, 5, 6]
  params: {}
  max_episode_steps: null
  time_limit_is_terminal: false
  wrappers: []
  log_info: []
  use_action_mask: true
  workers: 0
agent:
  name: pqn
  learning_rate: 0.003
  gamma: 0.99
  max_grad_norm: 10.0
  adam_epsilon: 1e-08
  normalize_observations: false
  reward_scale: 1.0
  sequence_length: 32
  epochs: 4
  num_minibatches: 4
  minibatch_size: null
  shuffle: true
  epsilon: {unit: fraction, linear: {0: 1.0, 0.5: 0.05}}
  q_lambda: 0.65
network:
  torso: cnn
  kwargs: {}
  hidden: [4]
  activation: relu
  layer_norm: true
  channels: [2]
  kernel_sizes: null
  strides: null
  core: none
  core_size: 128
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
sweep: {}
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
