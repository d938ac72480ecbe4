# Playground's settings for its control suite. They are meant for a GPU, and have not been run.
extends: ppo_brax_halfcheetah
env: {id: "playground:CheetahRun"}
agent: {learning_rate: 1e-3, gamma: 0.995, entropy_coef: 1e-2, reward_scale: 10, epochs: 16}
collect: {steps_per_env: 480}
stop: {env_steps: 59_965_440}
