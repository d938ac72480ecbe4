env:
  id: ../envs.py:Follow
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
  name: sac
  learning_rate: 0.003
  gamma: 0.99
  max_grad_norm: null
  adam_epsilon: 1e-08
  optimizer: null
  extra_loss: null
  normalize_observations: true
  reward_scale: 1.0
  sequence_length: 16
  replay_capacity: 32
  replay_episodes: null
  batch_size: 4
  warmup_env_steps: 0
  random_warmup: true
  env_steps_per_update: 5.0
  target_every_env_steps: 1
  target_tau: 0.005
  n_step: 1
  prioritized: false
  priority_alpha: 0.6
  priority_beta: 0.4
  burn_in: 0
  critic_learning_rate: 0.001
  num_critics: 2
  actor_every_updates: 2
  distribution: null
  num_atoms: 101
  value_range: [-100.0, 100.0]
  entropy_coef: auto
  target_entropy: auto
network:
  torso: mlp
  kwargs: {}
  hidden: [4]
  activation: relu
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
