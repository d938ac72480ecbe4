# Training episodes are cut at 200 steps, so that replay holds many starts. Evaluation plays all 1,000.
env: {id: "playground:CartpoleBalance", max_episode_steps: 200}
agent:
  name: sac
  learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}
  gamma: 0.995
  n_step: 3
  batch_size: 128
  target_entropy: -3
  replay_capacity: 400_000
  env_steps_per_update: 8
  target_every_env_steps: 8
  target_tau: 0.01
  normalize_observations: true
network: {hidden: [64, 64]}
collect: {num_envs: 16}
stop: {env_steps: 400_000}
evaluate: {env: {max_episode_steps: 1000}}
