extends: pqn_breakout
env: {id: Asterix-MinAtar}
network: {torso: cnn, hidden: [128]}
