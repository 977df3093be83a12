# RL Baselines3 Zoo's settings, with 3-step returns and a decay of the rate. Without those, its score comes and goes.
algorithm: dqn
env: {id: CartPole-v1}
training:
  lr: [[0, 2.3e-3], [50_000, 0]]
  n_step: 3
  batch_size: 64
  steps_per_round: 256
  updates_per_step: 0.5
  rounds_per_iteration: 4
  target_network_update_freq: 128
  epsilon: [[0, 1], [8000, 0.04]]
  grad_clip: 10
adjoint_clip: 1 # This is the Huber loss.
workers: {env_runners: 0, envs_per_runner: 1}
stop: {env_steps: 50_000}
