env:
  id: jaxmarl:overcooked
  kwargs: {layout: cramped_room}
  params: {shaping: {unit: fraction, linear: {0: 1, 0.5: 0}}}
agent:
  name: ppo
  learning_rate: {unit: fraction, linear: {0: 1.5e-3, 1: 0}}
  epochs: 2
  num_minibatches: 8
  reward_scale: 0.1
collect: {num_envs: 64, steps_per_env: 64}
stop: {env_steps: 2_000_000}
