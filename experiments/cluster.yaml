# 24 runners and a GPU learner, for the cluster that ../cluster.yaml launches.
# By the estimate in docs/benchmarks.md, more runners would only wait for the learner.
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.5}
model: {hidden: [512, 512], activation: relu}
training:
  lr: [[0, 1e-3], [200e6, 5e-5]]
  weight_decay: 0.05
  gamma: 0.98
  lambda_: 0.8
  train_batch_size_per_learner: 131072
  minibatch_size: 4096
  num_epochs: 1
  entropy_coeff: [[0, 0.02], [200e6, 0]]
  log_barrier_coeff: [[0, 0.04], [200e6, 0.015]]
  overlap_sampling: true
adjoint_clip: 3
workers: {env_runners: 24, learners: 1, gpus_per_learner: 1}
curriculum:
  window: 20000
  phases:
    - name: repair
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
evaluation: {every_iterations: 50}
checkpoint: {every_iterations: 50}
stop: {env_steps: 200e6}
