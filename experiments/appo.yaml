algorithm: appo
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.2}
model: {hidden: [128, 128], activation: relu}
training:
  lr: [[0, 3e-3], [160_000, 5e-4]]
  gamma: 0.9
  train_batch_size_per_learner: 256
  rollout_fragment_length: 16
  entropy_coeff: [[0, 0.01], [160_000, 0]]
adjoint_clip: 3
curriculum:
  window: 300
  phases:
    # Under the full penalty, an agent that is right one time in eleven learns never to name a cause.
    - {name: guess, env: {restarts: 0, reward_weights: {wrong_diagnosis: 0}}, promote_at: 0.5}
    - {name: all, env: {restarts: 3, reward_weights: {}}}
evaluation: {every_iterations: 200}
checkpoint: {every_iterations: 100}
stop: {env_steps: 160_000}
