# Atari, with the standard preprocessing and the settings of RL Baselines3 Zoo. Training clips the rewards. The
# evaluation does not, so it reports the game's score, whichever game env.id names.
# It needs the packages ale-py and opencv-python-headless.
env:
  id: ale_py:ALE/Pong-v5
  config: {frameskip: 1, repeat_action_probability: 0, obs_type: grayscale}   # the wrapper skips frames, and needs no colour
  wrappers:
    - gymnasium.wrappers:AtariPreprocessing
    - {id: "gymnasium.wrappers:ClipReward", config: {min_reward: -1, max_reward: 1}}
    - {id: "gymnasium.wrappers:FrameStackObservation", config: {stack_size: 4}}
model: {encoder: nature_cnn, hidden: []}
training:
  lr: [[0, 2.5e-4], [1e7, 0]]
  clip_param: [[0, 0.1], [1e7, 0]]
  train_batch_size_per_learner: 1024
  minibatch_size: 256
  num_epochs: 4
  entropy_coeff: 0.01
  grad_clip: 0.5
  adam_epsilon: 1e-5
  standardize_advantages: minibatch
workers: {envs_per_runner: 8}
evaluation:
  episodes: 5
  every_iterations: 200
  wrappers:
    - gymnasium.wrappers:AtariPreprocessing
    - {id: "gymnasium.wrappers:FrameStackObservation", config: {stack_size: 4}}
checkpoint: {every_iterations: 50}
stop: {env_steps: 1e7}
