"""Compiled programs and plain values by name, each made only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxrl.accel import cpu

Value = TypeVar("Value")
_compilers = ThreadPoolExecutor(2, "jaxrl-compiler")


class Shelf:
    """Holds what belongs to one key. A name must determine its value, given that key."""

    def __init__(self, key: tuple[Any, ...] = ()) -> None:
        self._key = key
        self._held: dict[Hashable, Any] = {}

    def within(self, *key: Any) -> Shelf:
        """Return a shelf for what depends on some more things."""
        return Shelf((*self._key, *key))

    def value(self, name: Hashable, make: Callable[[], Value]) -> Value:
        """Return the plain data that `make` gives."""
        if name not in self._held:
            self._held[name] = make()
        return self._held[name]

    def program(self, name: Hashable, trace: Callable[[], jax.stages.Traced]) -> Future[Any]:
        """Trace a program on this thread, and start to compile it on another."""
        if name not in self._held:
            self._held[name] = _compilers.submit(self._compile, trace().lower())
            if jax.process_count() > 1:  # the processes compile together, and so in one order
                self._held[name].result()
        return self._held[name]

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        compiled = lowered.compile()
        cpu.release_freed_memory()
        return compiled
