"""Learning curves and tables from run folders. Nothing here imports JAX."""
