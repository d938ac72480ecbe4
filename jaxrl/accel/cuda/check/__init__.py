"""The comparison with XLA that a kernel must pass before it is used."""
