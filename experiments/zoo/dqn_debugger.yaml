# Tuned on the validation split. It learns the cause well, and finds fewer fixes than the quickstart.
algorithm: dqn
env:
  id: "runsleuth.env:TrainingDebugger-v0"
  config: {evidence_noise: 0.35, cause_weights: {code_bug: 2, healthy: 2}}
model: {hidden: [128, 128], dueling: true}
training:
  lr: [[0, 1.5e-3], [1e6, 2e-5]]
  gamma: 0.93 # At 0.98 an idle step costs too little, and the greedy agent goes round in circles.
  n_step: 2
  batch_size: 256
  buffer_size: 1_000_000
  learning_starts: 10_000
  steps_per_round: 1024
  updates_per_step: 0.03125
  rounds_per_iteration: 16
  target_network_update_freq: 64
  epsilon: [[0, 1], [200_000, 0.1]]
workers: {env_runners: 0, envs_per_runner: 256}
stop: {env_steps: 1_000_000}
