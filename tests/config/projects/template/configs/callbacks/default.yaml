defaults:
  - model_checkpoint
  - early_stopping
  - _self_

model_checkpoint:
  dirpath: ${paths.output_dir}/checkpoints
  filename: "epoch_{epoch:03d}"
  monitor: val/acc
  mode: max

early_stopping:
  monitor: val/acc
  mode: max

model_summary:
  _target_: lightning.pytorch.callbacks.RichModelSummary

progress_bar:
  _target_: lightning.pytorch.callbacks.RichProgressBar
