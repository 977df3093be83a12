# MiniGrid, with the settings of RL Baselines3 Zoo. It needs the extra minigrid.
env:
  id: minigrid:MiniGrid-DoorKey-5x5-v0
  wrappers: ["minigrid.wrappers:ImgObsWrapper"]   # keeps the 7 x 7 view, and drops the mission's text
model: {hidden: [64, 64]}
training:
  lr: [[0, 2.5e-4], [40_000, 2.5e-4], [80_000, 0]]   # at the Zoo's constant rate, a solved policy can drift
  train_batch_size_per_learner: 1024
  minibatch_size: 64
  num_epochs: 10
  grad_clip: 0.5
  adam_epsilon: 1e-5
  standardize_advantages: minibatch
  normalize_observations: true
  normalize_rewards: true
workers: {envs_per_runner: 8}
evaluation: {episodes: 100, every_iterations: 25}
stop: {env_steps: 80_000}
