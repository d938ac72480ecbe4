# The Atari settings of PQN's authors. It needs the atari extra. For another game, change env.id.
env: {id: "atari:Pong"}
agent:
  name: pqn
  learning_rate: 2.5e-4
  epsilon: {unit: fraction, linear: {0: 1, 0.1: 0.001}}
  q_lambda: 0.65
  num_minibatches: 32
  epochs: 2
collect: {num_envs: 128, steps_per_env: 32}
stop: {env_steps: 10_000_000}
evaluate: {episodes: 16}
