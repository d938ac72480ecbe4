"""Acceleration. Nothing here changes a result by more than rounding.

`cpu` and `fusing` work around overheads of XLA. `cuda` is a plug-in that jaxrl also runs without.
"""
