env: {id: CartPole-v1}
agent: {name: dqn}
collect: {num_envs: 10}
stop: {env_steps: 500_000}
