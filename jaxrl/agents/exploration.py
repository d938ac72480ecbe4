"""The key with which the Q-learning agents explore."""

from jaxrl.extend import Key

EPSILON = Key(
    {"unit": "fraction", "linear": {0: 1, 0.5: 0.05}},
    "The chance of a random action. Without a budget the default falls over 250,000 steps.",
    low=0,
    high=1,
    without_budget={"unit": "env_steps", "linear": {0: 1, 250_000: 0.05}},
)
