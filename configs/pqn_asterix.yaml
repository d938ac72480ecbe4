extends: pqn_breakout
env: {id: Asterix-MinAtar}
network: {torso: cnn, hidden: [128]}
stop: {env_steps: 10_000_000}
