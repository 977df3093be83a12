# The quickstart's env, networks and curriculum. docs/debugger_env.md says why they are so.
algorithm: appo
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.5}
model: {hidden: [128, 128], activation: relu}
training:
  lr: [[0, 3e-3], [1e6, 3e-3], [2e6, 1e-4]]
  gamma: 0.98
  train_batch_size_per_learner: 1024
  rollout_fragment_length: 8
  entropy_coeff: [[0, 0.02], [2e6, 0]]
adjoint_clip: 3
curriculum:
  window: 2000
  phases:
    - name: repair # learn which fix works, before a quick diagnosis is worth more than trying one
      env:
        max_difficulty: 3
        restarts: 8
        cause_weights: {code_bug: 6}
        reward_weights: {convergence: 1, diagnosis: 0.1, wrong_diagnosis: -0.1, wrong_code_fix: 0}
      promote_at: 0.97
    - name: diagnose
      env: {restarts: 3, cause_weights: {code_bug: 2, healthy: 2}, reward_weights: {}}
      promote_at: 0.75
    - name: all
      env: {max_difficulty: 5, evidence_noise: 0.35}
evaluation: {every_iterations: 250}
checkpoint: {every_iterations: 250}
stop: {env_steps: 2e6}
