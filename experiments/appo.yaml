algorithm: appo
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.35}
model: {hidden: [128, 128], activation: relu}
training:
  lr: [[0, 3e-3], [200_000, 3e-4]]
  gamma: 0.98
  train_batch_size_per_learner: 512
adjoint_clip: 3
evaluation: {every_iterations: 100}
checkpoint: {every_iterations: 100}
stop: {env_steps: 200_000}
