# PPO on CartPole with AdamW, a cosine schedule, and the extra loss of penalty.py.
extends: ppo_cartpole
agent:
  optimizer: {id: "optax:adamw", kwargs: {weight_decay: 1e-4}}
  learning_rate: {unit: fraction, cosine: {0: 1e-3, 1: 0}}
  extra_loss: penalty.py:logit_penalty
