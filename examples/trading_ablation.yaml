# Why a DQN does not learn: too few gradient steps, or a target that lags too far.
extends: trading.yaml
env: {id: trading.py:TradingGymnax}
collect: {num_envs: 35}
num_seeds: 8
sweep:
  agent.env_steps_per_update: [1, 35]
  agent.target_tau: [1, 0.1, 0.01]
