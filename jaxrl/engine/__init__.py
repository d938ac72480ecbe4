"""Runs any agent on any env: collection, iterations, stopping, populations and evaluation."""
