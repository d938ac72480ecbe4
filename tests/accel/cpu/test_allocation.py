"""Keeping and releasing freed memory, each in a process whose heap no other test has touched."""

import os
import platform
import subprocess
import sys

import pytest

# Prints the pages that are faulted in by ten calls which each need two blocks of 40 MB.
KEEPING = """
import resource
from concurrent.futures import ThreadPoolExecutor
from jaxrl.accel import cpu

def faults(calls):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(calls):
        len([bytearray(40 * 2**20), bytearray(40 * 2**20)])
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

thread = ThreadPoolExecutor(1)
for keep in (lambda: None, cpu.keep_freed_memory):
    keep()
    for call in (faults, lambda calls: thread.submit(faults, calls).result()):
        call(2)
        print(call(10))
"""

# Prints the resident MB that are given back after 200 MB were freed between pieces that stay.
RELEASING = """
import psutil
from jaxrl.accel import cpu

pieces = [bytearray(50_000) for _ in range(4400)][10::11]
before = psutil.Process().memory_info().rss
cpu.release_freed_memory()
print((before - psutil.Process().memory_info().rss) // 10**6)
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="these are glibc's calls")


def printed_by(program):
    env = {k: x for k, x in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=env | {"JAX_PLATFORMS": "cpu"}, text=True
    )
    return [int(word) for word in printed.split()]


def test_memory_freed_in_small_pieces_goes_back_to_the_system():
    assert printed_by(RELEASING) == [pytest.approx(200, abs=20)]


def test_repeated_calls_map_no_new_pages_on_any_thread():
    main_before, other_before, main, other = printed_by(KEEPING)
    assert main < main_before / 10
    assert other < other_before / 10
