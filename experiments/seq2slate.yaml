# Which fixes to try first. Make the logs with: runsleuth bank log-slates --out runs/slates.parquet
algorithm: seq2slate
logs: ../runs/slates.parquet
model: {width: 64, layers: 1}
training:
  lr: [[0, 3e-3], [400_000, 1e-4]]
  batch_size: 1024
  baseline_warmup_num_batches: 20
  clamp: universal
  clamp_limit: 24
adjoint_clip: 3
evaluation: {every_iterations: 50}
checkpoint: {every_iterations: 50}
stop: {env_steps: 400_000}
