"""The host side of a run: chunks, logging, saving, signals and resuming."""
