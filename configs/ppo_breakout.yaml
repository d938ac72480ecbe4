extends: ppo_spaceinvaders
env: {id: Breakout-MinAtar}
agent: {gae_lambda: 0.8, entropy_coef: 0.03}
