# Any Gymnasium env trains the same way. Only env.id and one stop key are required.
env: {id: CartPole-v1}
model: {hidden: [64, 64]}
training:
  lr: [[0, 2e-3], [300_000, 0]]
  train_batch_size_per_learner: 2048
  minibatch_size: 256
  num_epochs: 8
  normalize_rewards: true
workers: {envs_per_runner: 16}
stop: {env_steps: 300_000}
