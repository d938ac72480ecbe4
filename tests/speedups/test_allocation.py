"""Keeping freed memory, in a process of its own, since the setting lasts."""

import os
import platform
import subprocess
import sys

import pytest

# Prints the pages that are faulted in by ten calls which each need two blocks of 40 MB.
PROGRAM = """
import resource
from concurrent.futures import ThreadPoolExecutor
from jaxrl import speedups

def faults(calls):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(calls):
        len([bytearray(40 * 2**20), bytearray(40 * 2**20)])
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

thread = ThreadPoolExecutor(1)
for keep in (lambda: None, speedups.keep_freed_memory):
    keep()
    for call in (faults, lambda calls: thread.submit(faults, calls).result()):
        call(2)
        print(call(10))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these options")
def test_repeated_calls_map_no_new_pages_on_any_thread():
    env = {k: x for k, x in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=env | {"JAX_PLATFORMS": "cpu"}, text=True
    )
    main_before, other_before, main, other = map(int, printed.split())
    assert main < main_before / 10
    assert other < other_before / 10
