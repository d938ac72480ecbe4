"""Schema, loading, overrides and sweep expansion. Nothing here imports JAX."""
