"""The regime of PPO and PQN: some epochs of minibatches over each rollout."""
