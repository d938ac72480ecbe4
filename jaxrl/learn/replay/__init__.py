"""The regime of DQN, SAC and TD3: draws from a replay buffer, beside target networks."""
