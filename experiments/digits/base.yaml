train:
  length: 20ep
  batch_size: 64
validate:
  metric: val/acc
workers:
  count: 2
