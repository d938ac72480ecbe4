"""The run folder: its files, checkpoints, metric sinks and exported policies."""
