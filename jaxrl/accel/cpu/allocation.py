"""Telling glibc which freed memory to keep, and which to give back to the system.

XLA's CPU back end allocates a call's working memory anew each time. glibc gives a block of more
than 32 MB straight back to the system, so every call would pay for all of its pages again.
With several cores, XLA's own threads allocate, and glibc unmaps a thread's heap once it is empty.

The compiler has the opposite trouble. It frees hundreds of MB in small pieces between those that
it keeps. glibc holds on to them, and the large arrays of training cannot use them.
"""

from __future__ import annotations

import ctypes
import os
import platform

import jax

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # the numbers of these options in malloc.h
_LARGEST_KEPT = 2**27  # bytes; a call that needs more is too long for its pages to matter
_THREAD_HEAP = 2**26  # bytes; with this much to be held in reserve, an empty one is kept


def keep_freed_memory() -> None:
    """Have glibc keep large freed blocks in this process, unless the user has set its options."""
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT):  # glibc before 2.35 refuses
            mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
            mallopt(_TOP_PAD, _THREAD_HEAP)


def release_freed_memory() -> None:
    """Have glibc give the pages that this process has freed back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
