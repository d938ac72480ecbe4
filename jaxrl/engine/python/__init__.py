"""Training on Python envs: the host steps them, and calls the compiled loop to learn."""
