# Training episodes are cut at 200 steps, so that each rollout holds starts. Evaluation plays all 1,000.
env: {id: "playground:CartpoleBalance", max_episode_steps: 200}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  gamma: 0.995
  gae_lambda: 0.97
  entropy_coef: 0
  num_minibatches: 16
  clip_value: false
  normalize_observations: true
  normalize_rewards: true
  squash: true
  initial_log_std: -0.7
network: {hidden: [32, 32]}
collect: {num_envs: 16, steps_per_env: 200}
stop: {env_steps: 480_000}
evaluate: {env: {max_episode_steps: 1000}}
