import os

# Set before JAX starts: tests of sharding need several devices, and every run stays on the CPU
# unless the caller names another platform.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
