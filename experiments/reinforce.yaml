algorithm: reinforce
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.35}
model: {hidden: [128, 128], activation: relu}
training:
  lr: [[0, 1.5e-3], [1.5e6, 3e-4]]
  gamma: 0.9
  batch_size: 192
  restart_count: 2
adjoint_clip: 3
curriculum:
  window: 1000
  phases:
    # Under the full penalty, an agent that is right one time in eleven learns never to name a cause.
    - {name: guess, env: {restarts: 0, reward_weights: {wrong_diagnosis: 0}}, promote_at: 0.5}
    - {name: all, env: {restarts: 3, reward_weights: {}}}
evaluation: {every_iterations: 200}
checkpoint: {every_iterations: 200}
stop: {env_steps: 1.5e6}
