"""An agent's contract and its gradient step, and the two regimes that decide when it learns."""
