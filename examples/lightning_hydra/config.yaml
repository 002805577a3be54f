seed: 0
global_batch_size: 50  # for any number of ranks
learning_rate: 0.01
gradient_clamp: 1.0
start_from: null  # a Lightning checkpoint: its path, or wandb://entity/project/artifact:alias
weights_only: false

trainer:
  max_epochs: 6
  max_steps: 140
  limit_train_batches: 25
  limit_val_batches: 3
  log_every_n_steps: 1
  profiler: simple

wandb:
  project: lightning-hydra
  mode: offline  # or online, once you have logged in
  id: null  # of a run to continue

hydra:
  run:
    dir: ${oc.env:PERDURE_RUN_DIR,outputs}/hydra
  sweep:
    dir: ${oc.env:PERDURE_RUN_DIR,outputs}/hydra
