extends: ppo_memorychain
agent: {name: pqn, q_lambda: 0.95, epsilon: {unit: fraction, linear: {0: 1, 0.5: 0.05}}}
