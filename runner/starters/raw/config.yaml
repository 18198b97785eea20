main: train.py:main
params:
  width: 64
  lr: 1e-2
train:
  length: 10ep
  batch_size: 64
validate:
  metric: val/acc
workers:
  count: 1
