# A stock env with a wrapper, metrics, an encoder and a callback of one's own. They are all in parts.py.
env:
  id: Pendulum-v1
  wrappers:
    - {id: "./parts.py:Upright", config: {degrees: 10}}
model:
  encoder: {id: "./parts.py:FourierFeatures", config: {waves: 16}}
  hidden: [64, 64]
callbacks: ["./parts.py:WatchFrequencies"]
training:
  lr: [[0, 2e-3], [150_000, 2e-4]]
  gamma: 0.95
  train_batch_size_per_learner: 2048
  minibatch_size: 256
  num_epochs: 8
  normalize_rewards: true
workers: {envs_per_runner: 8}
stop: {env_steps: 150_000}
