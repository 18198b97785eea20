_target_: src.models.classifier.Classifier

net:
  _target_: src.models.classifier.mlp
  width: 16
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 1e-2
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  patience: 0
loss:
  smoothing: 0.1
