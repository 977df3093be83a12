algorithm: reinforce
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.35}
model: {hidden: [128, 128], activation: relu}
training:
  lr: [[0, 2e-3], [2e6, 2e-4]]
  batch_size: 256
  restart_count: 2
adjoint_clip: 3
evaluation: {every_iterations: 100}
checkpoint: {every_iterations: 100}
stop: {env_steps: 2e6}
