"""The host's side of a run: the training loop, logging, checkpoints, signals and resuming.

A member is one agent of the population. A batch is the members that train together in one compiled
program, and a chunk is the iterations that they run in one call to the device. In shapes, `P` is
the number of members in a batch.
"""
