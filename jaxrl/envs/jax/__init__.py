"""Envs that are written in JAX, and so are compiled into the training program."""
