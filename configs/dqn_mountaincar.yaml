extends: dqn_acrobot
env: {id: MountainCar-v0}
