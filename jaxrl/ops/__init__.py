"""The mathematics of reinforcement learning, as small pure functions.

In shapes, `T` is time, `N` the envs, `L` the length of a sequence, and `B` the sequences in a
minibatch.
"""
