env: {id: CartPole-v1}
agent: {name: ppo}
stop: {env_steps: 500_000}
