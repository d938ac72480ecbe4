"""Print the timestamps that reach an LSTM's loss, with shuffling off and on."""

import gymnasium
import numpy as np

import jaxrl


class Timestamps(gymnasium.Env):
    """The observation is the time."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([self.time]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 0.0, False, False, {}


for shuffle in (False, True):
    trainer = jaxrl.Trainer(
        {
            "env": {"id": Timestamps},
            "agent": {"name": "ppo", "sequence_length": 4, "minibatch_size": 8, "shuffle": shuffle},
            "network": {"core": "lstm", "core_size": 8},
            "collect": {"num_envs": 2, "steps_per_env": 10},
            "stop": {"iterations": 1},
        }
    )
    print(f"shuffle: {shuffle}")
    for number, batch in enumerate(trainer.inspect(trainer.init()).minibatches(epoch=0)):
        for window in np.flatnonzero(batch.valid.any(0)):
            times = batch.obs[batch.valid[:, window], window, 0]
            print(f"  minibatch {number}, env {batch.env_index[0, window]}: {times.astype(int)}")
    trainer.close()
