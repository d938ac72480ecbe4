"""Small Python envs with known answers. Workers import this, so it imports no JAX."""

import os
import random
import sys
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Observes [steps taken, a random start] and pays the step number. Action 1 terminates.

    It returns one array again and again, changed in place.
    """

    observation_space = spaces.Box(0, 100, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = getattr(self, "obs", np.zeros(2, np.float32))
        self.obs[:] = 0, self.draw()
        return self.obs, {}

    def step(self, action):
        self.obs[0] += 1
        return self.obs, self.obs[0], action == 1, False, {"double": 2 * self.obs[0]}

    def draw(self):
        return self.np_random.random()


def limited_walk():
    return gymnasium.wrappers.TimeLimit(Walk(), 3)


if "LimitedWalk-v0" not in gymnasium.registry:  # this file is also imported by its path
    gymnasium.register("LimitedWalk-v0", Walk, max_episode_steps=3)


class GlobalWalk(Walk):
    def draw(self):
        return np.random.random() + random.random()


class EzWalk(Walk, gymnasium.utils.EzPickle):
    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)


class LockedWalk(Walk):
    def __init__(self):
        self.lock = threading.Lock()


class Proxy:
    """Forwards every attribute, so it pickles but recurses without end when it is unpickled."""

    def __init__(self):
        self.env = Walk()

    def __getattr__(self, name):
        return getattr(self.env, name)


class Licensed(Walk):
    """Takes the one licence when it is built, and gives it back when it is closed."""

    taken = 0

    def __init__(self):
        assert Licensed.taken == 0
        Licensed.taken += 1

    def close(self):
        Licensed.taken -= 1


class Reconnecting(Licensed):
    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        self.__init__()
        vars(self).update(state)


class PaintedWalk(Walk):
    def __init__(self, render_mode=None, ink=255):
        self.render_mode, self.ink = render_mode, ink

    def render(self):
        image = np.zeros((240, 240, 3), np.uint8)
        image[: 1 + int(self.obs[0])] = self.ink
        return image if self.render_mode == "rgb_array" else None


class Faulty(Walk):
    """Goes wrong in the way that `fault` names, at step `at`; 0 is the reset."""

    def __init__(self, fault, at=1):
        self.fault, self.at = fault, at
        if fault == "sys.exit" and at is None:
            sys.exit(0)

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        if self.at:
            return obs, info
        if self.fault == "sys.exit":
            sys.exit(0)
        return obs if self.fault == "no info" else (obs * np.nan, info)

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        info = {"jax": "jax" in sys.modules, "pid": os.getpid()}
        if obs[0] != self.at:
            return obs, reward, False, False, info
        return {
            "raise": lambda: self.explode(),
            "exit": lambda: os._exit(7),
            "sys.exit": lambda: sys.exit(0),
            "hang": lambda: time.sleep(60),
            "four": lambda: (obs, reward, False, info),
            "shape": lambda: (obs[:1], reward, False, False, info),
            "dtype": lambda: (np.array(["a", "b"]), reward, False, False, info),
            "nan": lambda: (obs, np.nan, False, False, info),
            "vector": lambda: (obs, obs, False, False, info),
            "none": lambda: (obs, None, False, False, info),
        }[self.fault]()

    def explode(self):
        raise RuntimeError("the market is closed")


class Mixed:
    """Not a Gymnasium subclass. It observes every kind of space, and pays its action."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 2, 1), np.uint8),
        parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]),
        bits=spaces.MultiBinary(2),
        wide=spaces.Box(0, 1, (), np.float64),
    )

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(2, start=5)

    def reset(self, seed=None):
        image = np.full((2, 2, 1), 200, np.uint8)
        return {"wide": 0.5, "image": image, "parts": [-1, [1, 2]], "bits": [0, 1]}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.reset()[0], np.sum(action), False, False, {}


class Masked(Walk):
    """Allows only the action that equals its step count, and so nothing after three steps."""

    action_space = spaces.Discrete(3)

    def __init__(self, source):
        self.source = source
        if source == "method":
            self.action_masks = self.mask
        if source == "observation":
            parts = {"observation": Walk.observation_space, "action_mask": spaces.MultiBinary(3)}
            self.observation_space = spaces.Dict(parts)

    def mask(self):
        return (np.arange(3) == self.obs[0]).astype(np.int8)

    def report(self):
        if self.source == "observation":
            return {"observation": self.obs, "action_mask": self.mask()}, {}
        return self.obs, {"action_mask": self.mask()} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.report()

    def step(self, action):
        super().step(action)
        obs, info = self.report()
        return obs, 0.0, False, False, info


class Adder(gymnasium.Env):
    """One step, whose reward is the sum of the parts of its Dict action."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(x=spaces.Box(-1, 1), n=spaces.Tuple([spaces.Discrete(3)]))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), action["x"][0] + action["n"][0], True, False, {}
