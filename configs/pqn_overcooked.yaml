env:
  id: jaxmarl:overcooked
  kwargs: {layout: cramped_room}
  params: {shaping: {unit: fraction, linear: {0: 1, 0.5: 0}}}
agent:
  name: pqn
  mix: sum
  learning_rate: {unit: fraction, linear: {0: 7e-4, 1: 0}}
  epsilon: {unit: fraction, linear: {0: 1, 0.25: 0.05}}
  q_lambda: 0.5
  epochs: 2
  num_minibatches: 8
  reward_scale: 0.1
network: {hidden: [64, 64]}
collect: {num_envs: 64, steps_per_env: 16}
stop: {env_steps: 3_000_000}
