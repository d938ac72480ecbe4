"""Compiled programs and plain values by name. Each is made once, and may be kept for later."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxrl.kept.serializing import compile_to_keep
from jaxrl.kept.store import Store, cores

Value = TypeVar("Value")
# One compile keeps about two cores busy. Programs wait their turn in the order in which they are
# needed, so with few cores the evaluation is compiled while training runs.
_compilers = ThreadPoolExecutor(max(1, min(4, cores() // 2)), "jaxrl-compiler")


class Shelf:
    """Holds what belongs to one key. Given that key, a name must determine its value.

    Args:
        store: Keeps the values and programs for later starts. Without one they last as long as
            the shelf.
        key: Plain data whose `repr` is the same in every process.
        devices: Those on which its programs run, in their order.
    """

    def __init__(
        self, store: Store | None = None, key: tuple[Any, ...] = (), devices: Sequence[Any] = ()
    ) -> None:
        self._store, self._key, self._devices = store, key, devices
        self._held: dict[Hashable, Any] = {}

    @property
    def is_lasting(self) -> bool:
        """Whether what it holds is kept for later starts."""
        return self._store is not None

    def within(self, *key: Any, lasting: bool = True, devices: Sequence[Any] = ()) -> Shelf:
        """Return a shelf for what depends on some more things. Unless `lasting`, it keeps none."""
        return Shelf(self._store if lasting else None, (*self._key, *key), devices or self._devices)

    def value(
        self,
        name: Hashable,
        make: Callable[[], Value],
        lasts: Callable[[Value], bool] | None = None,
    ) -> Value:
        """Return the plain data that `make` gives. It is kept unless `lasts` says no."""
        if name not in self._held:
            if found := self._load(name):
                return self._held.setdefault(name, found[0])
            self._held[name] = value = make()
            if self._store and (lasts is None or lasts(value)):
                self._store.save(repr((*self._key, name)), value)
        return self._held[name]

    def program(
        self, name: Hashable, trace: Callable[[], jax.stages.Traced], lasting: bool = True
    ) -> Future[Any]:
        """Start to load a program, or else trace it on this thread and start to compile it."""
        if name not in self._held:
            if found := lasting and self._load(name):
                self._held[name] = _compilers.submit(found[0].load)
            else:
                self._held[name] = self._compile(name if lasting else None, trace())
        return self._held[name]

    def _load(self, name: Hashable) -> tuple[Any] | None:
        return self._store.load(repr((*self._key, name))) if self._store else None

    def _compile(self, name: Hashable | None, traced: jax.stages.Traced) -> Future[Any]:
        lowered = traced.lower()

        def compile_and_keep() -> jax.stages.Compiled:
            if self._store is None or name is None:
                return lowered.compile()
            compiled, serialized = compile_to_keep(lowered, self._devices)
            if serialized:
                self._store.save(repr((*self._key, name)), serialized)
            return compiled

        future = _compilers.submit(compile_and_keep)
        if jax.process_count() > 1:  # the processes compile together, and so in one order
            future.exception()
        return future
