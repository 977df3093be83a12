# `runsleuth train` trains this file once, and `runsleuth sweep` runs its sweep.
env: {id: "./bakery.py:Bakery"}
model: {hidden: [64, 64]}
training: {lr: 3e-3, gamma: 0.8, train_batch_size_per_learner: 2048, minibatch_size: 256, normalize_rewards: true}
curriculum:
  window: 100
  phases:
    - {name: regulars, env: {randomness: 0}, promote_at: 7.5}
    - {name: walk-ins, env: {randomness: 1}}
evaluation: {episodes: 50, every_iterations: 4}
stop: {env_steps: 65536}
sweep:
  seeds: [0, 1, 2, 3, 4]
  space:
    training.lr: {grid: [3e-4, 3e-3]}
    training.gamma: {grid: [0.8, 0.99]}
