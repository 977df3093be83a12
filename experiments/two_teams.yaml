# Two agents cover a goal, and an adversary that cannot see which landmark it is tries to reach it.
# It needs the extra `pettingzoo`, and mpe2.
env: {id: "mpe2:simple_adversary_v3"}
policies: {adversary: "adversary_*", defenders: "agent_*"}
model: {hidden: [64, 64]}
training:
  lr: 1e-3
  gamma: 0.98
  lambda_: 0.8
  train_batch_size_per_learner: 1024
  minibatch_size: 128
  num_epochs: 8
  entropy_coeff: 0.02
  grad_clip: 0.5
evaluation: {metric: policies/defenders/episode_return, every_iterations: 20}
stop: {env_steps: 80_000}
