# To see it fail without memory, add --set model.memory=null
env: {id: "./tasks.py:Recall"}
model: {memory: gru, memory_size: 32, hidden: [32]}
training:
  lr: 3e-3
  train_batch_size_per_learner: 1024
  minibatch_size: 256
  entropy_coeff: 0.01
evaluation: {episodes: 400, every_iterations: 50}
stop: {env_steps: 40_000}
