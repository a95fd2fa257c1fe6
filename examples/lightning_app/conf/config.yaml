defaults:
  - model: small
  - optimizer: adamw
  - _self_

seed: 0
batch_size: 32
ckpt_path: null

trainer:
  _target_: lightning.Trainer
  max_steps: 1000
  log_every_n_steps: 10
  enable_progress_bar: false
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}
    name: csv
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: ${hydra:runtime.output_dir}/checkpoints
      every_n_train_steps: 50
      save_on_exception: true  # which includes the stop signal
