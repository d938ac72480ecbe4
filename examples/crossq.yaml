env: {id: Pendulum-v1}
agent: {name: crossq.py:CrossQ, critic_width: 64, warmup_env_steps: 1000, batch_size: 128}
network: {hidden: [64, 64]}
stop: {env_steps: 10_000}
