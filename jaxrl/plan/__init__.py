"""From a config to batches of members with their programs, and to what `explain` prints."""
