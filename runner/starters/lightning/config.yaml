main: runner.lightning:main
params:
  model: {_target_: spirals.Classifier, width: 64, lr: 1e-2}
  data: {_target_: spirals.Spirals}
train:
  length: 10ep
  batch_size: 64
validate:
  metric: val/acc
workers:
  count: 1
