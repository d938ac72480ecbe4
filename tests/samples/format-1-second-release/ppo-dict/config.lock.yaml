env:
  id: ../envs.py:Car
  kwargs: {}
  params: {}
  randomize: null
  action_repeat: 1
  max_episode_steps: null
  time_limit_is_terminal: false
  wrappers: []
  frame_stack: 1
  log_info: []
  use_action_mask: true
  workers: 0
agent:
  name: ppo
  learning_rate: 0.05
  gamma: 0.99
  max_grad_norm: 0.5
  adam_epsilon: 1e-05
  optimizer: null
  extra_loss: null
  normalize_observations: false
  reward_scale: 1.0
  sequence_length: 32
  epochs: 2
  num_minibatches: 2
  minibatch_size: null
  shuffle: true
  normalize_rewards: false
  gae_lambda: 0.95
  clip_range: 0.2
  clip_value: true
  entropy_coef: 0.01
  value_coef: 0.5
  target_kl: null
  normalize_advantages: true
  initial_log_std: 0.0
  squash: false
  state_dependent_std: false
  adaptive_kl: null
network:
  torso: mlp
  kwargs: {}
  hidden: [4]
  activation: tanh
  layer_norm: false
  channels: null
  kernel_sizes: null
  strides: null
  image_layout: auto
  scale_images: auto
  core: "none"
  core_size: 128
  core_kwargs: {}
  head_hidden: []
  shared: null
  critic_hidden: null
  actor_inputs: null
  critic_inputs: null
  dtype: float32
collect:
  num_envs: 2
  steps_per_env: 10
  episodes_per_env: null
stop:
  iterations: null
  env_steps: 80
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
  env: {}
  greedy: true
log:
  every_iterations: 1
  tensorboard: false
  wandb: null
callbacks: []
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
