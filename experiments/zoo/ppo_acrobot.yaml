# RL Baselines3 Zoo's settings.
env: {id: Acrobot-v1}
model: {hidden: [64, 64]}
training:
  lambda_: 0.94
  train_batch_size_per_learner: 4096
  minibatch_size: 64
  num_epochs: 4
  grad_clip: 0.5
  adam_epsilon: 1e-5
  standardize_advantages: minibatch
  normalize_observations: true
  normalize_rewards: true
workers: {env_runners: 0, envs_per_runner: 16}
evaluation: {every_iterations: 50}
stop: {env_steps: 1_000_000}
