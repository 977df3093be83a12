# The agent that `runsleuth diagnose` ships with. build.py trains it on a widened bank.
env:
  id: "./few_restarts.py:FewRestarts-v0"
  config: {evidence_noise: 0.35, cause_weights: {code_bug: 3, healthy: 3}}
model: {hidden: [128, 128], activation: relu}
training:
  lr: [[0, 2e-3], [1e6, 2e-3], [3e6, 5e-5]]
  weight_decay: 0.05
  gamma: 0.98
  lambda_: 0.8
  train_batch_size_per_learner: 8192
  num_epochs: 1
  entropy_coeff: [[0, 0.02], [3e6, 0]]
  log_barrier_coeff: [[0, 0.04], [3e6, 0.01]]
workers: {env_runners: 0}
adjoint_clip: 3
evaluation: {env: {restarts: 0}, every_iterations: 200}
checkpoint: {every_iterations: 100}
stop: {env_steps: 3e6}
