"""What runs an agent: its networks, its gradient steps, and the two regimes of learning."""
