# RL Baselines3 Zoo's network and buffer, with 3-step returns, a decay of the rate, and a quarter of its updates.
algorithm: dqn
env: {id: Acrobot-v1}
training:
  lr: [[0, 1e-3], [100_000, 5e-5]]
  n_step: 3
  buffer_size: 50_000
  steps_per_round: 100
  updates_per_step: 0.25
  rounds_per_iteration: 20
  target_network_update_freq: 64
  epsilon: [[0, 1], [12_000, 0.1]]
  grad_clip: 10
adjoint_clip: 1 # This is the Huber loss.
workers: {env_runners: 0, envs_per_runner: 1}
stop: {env_steps: 100_000}
