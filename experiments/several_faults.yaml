# One PPO agent for TrainingDebugger-v1, at every budget. docs/debugger_env.md describes the env.
env:
  id: "runsleuth.env:TrainingDebugger-v1"
  config: {evidence_noise: 0.15, extra_cases: true, show_answers: true}
model: {hidden: [128, 128], activation: relu, critic_only: [answers]}
teacher: {agent: tutor, weight: [[0, 3], [2e6, 0]]}
training:
  lr: [[0, 3e-3], [2e6, 3e-3], [6e6, 5e-5]]
  weight_decay: 0.2
  gamma: 0.99
  lambda_: 0.8
  train_batch_size_per_learner: 8192
  minibatch_size: 512
  num_epochs: 1
  entropy_coeff: 0.003
  log_barrier_coeff: 0.005
workers: {env_runners: 0}
adjoint_clip: 3
evaluation: {every_iterations: 200}
checkpoint: {every_iterations: 200}
stop: {env_steps: 6e6}
