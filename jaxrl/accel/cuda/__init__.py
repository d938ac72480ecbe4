"""CUDA kernels in place of the stages of an iteration."""
