# Box actions, with both normalisers.
env: {id: Pendulum-v1}
model: {hidden: [64, 64]}
training:
  lr: [[0, 2e-3], [200_000, 2e-4]]
  gamma: 0.95
  train_batch_size_per_learner: 2048
  minibatch_size: 256
  num_epochs: 8
  normalize_observations: true
  normalize_rewards: true
workers: {envs_per_runner: 16}
stop: {env_steps: 200_000}
