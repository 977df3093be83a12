# RL Baselines3 Zoo's settings. It needs the extra box2d.
env: {id: LunarLander-v3}
model: {hidden: [64, 64]}
training:
  gamma: 0.999
  lambda_: 0.98
  train_batch_size_per_learner: 16384
  minibatch_size: 64
  num_epochs: 4
  entropy_coeff: 0.01
  grad_clip: 0.5
  adam_epsilon: 1e-5
  standardize_advantages: minibatch
workers: {env_runners: 0, envs_per_runner: 16}
evaluation: {every_iterations: 20}
stop: {env_steps: 1_000_000}
