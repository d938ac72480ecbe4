extends: pqn_breakout
env: {id: Freeway-MinAtar}
agent: {learning_rate: {unit: fraction, linear: {0: 1e-3, 1: 0}}}
stop: {env_steps: 4_000_000}
