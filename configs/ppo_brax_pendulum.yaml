# The settings of Brax's training notebook for this task. bench/brax_ppo.py runs both trainers on them.
env: {id: "brax:inverted_pendulum"}
agent:
  name: ppo
  learning_rate: 3e-4
  gamma: 0.97
  entropy_coef: 1e-2
  reward_scale: 10
  epochs: 4
  num_minibatches: 32
  clip_range: 0.3
  clip_value: false
  max_grad_norm: null
  adam_epsilon: 1e-8
  normalize_observations: true
  squash: true
  state_dependent_std: true
  initial_log_std: -0.37
network: {hidden: [32, 32, 32, 32], critic_hidden: [256, 256, 256, 256, 256], activation: swish}
collect: {num_envs: 2048, steps_per_env: 80}
stop: {env_steps: 1_966_080}
