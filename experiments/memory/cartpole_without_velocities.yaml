# To see it fail without memory, add --set model.memory=null
env:
  id: CartPole-v1
  wrappers: ["./tasks.py:HideVelocities"]
model: {memory: lstm, memory_size: 64, hidden: [64]}
training:
  lr: [[0, 2e-3], [60_000, 0]]
  gamma: 0.98
  lambda_: 0.8
  train_batch_size_per_learner: 512
  minibatch_size: 256
  num_epochs: 8
  max_seq_len: 32
  grad_clip: 0.5
  normalize_observations: true
  normalize_rewards: true
evaluation: {every_iterations: 100}
checkpoint: {every_iterations: 100}
stop: {env_steps: 60_000}
