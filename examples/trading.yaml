# A textbook DQN on the trading day. env.id=examples/trading.py:TradingGymnax runs it compiled.
env: {id: trading.py:TradingEnv, log_info: [profit]}
agent:
  name: dqn
  gamma: 0.999
  learning_rate: 5e-4
  epsilon: {unit: env_steps, linear: {0: 1, 72_000: 0.02}}
  batch_size: 64
  warmup_env_steps: 1000
  env_steps_per_update: 1
  target_every_env_steps: 600
network: {hidden: [64]}
stop: {env_steps: 72_000} # 3,000 days of 24 hours
evaluate: {episodes: 1} # the day is always the same
