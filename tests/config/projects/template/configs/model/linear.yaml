defaults:
  - _self_

_target_: src.models.classifier.Classifier

net:
  _target_: torch.nn.Linear
  in_features: 4
  out_features: 2
optimizer:
  _target_: torch.optim.SGD
  _partial_: true
  lr: 0.1
loss:
  smoothing: 0.0
