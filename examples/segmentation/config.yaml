seed: 0
width: 16
iterations: 160
warmup_iterations: 20
power: 0.9
learning_rate: 0.02
global_batch_size: 24
validate_every: 40
wandb:
  project: segmentation
  mode: offline  # or online, once you have logged in
