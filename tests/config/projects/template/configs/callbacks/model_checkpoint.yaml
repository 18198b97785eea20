model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: null
  monitor: null
  save_last: True
  auto_insert_metric_name: False
