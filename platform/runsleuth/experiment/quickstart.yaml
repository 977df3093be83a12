name: quickstart
env: {id: "runsleuth.env:TrainingDebugger-v0"}
training:
  lr: 1e-3
  entropy_coeff: 0.02
curriculum:
  window: 500
  phases:
    - {name: plain, env: {max_difficulty: 2}, promote_at: 0.5}
    - {name: odd, env: {max_difficulty: 3}, promote_at: 0.6}
    - {name: all, env: {max_difficulty: 5}}
evaluation: {every_iterations: 50}
checkpoint: {every_iterations: 50}
stop: {env_steps: 4_000_000}
