name: run
params:
  size: 48          # four steps an epoch
  val_size: 21
  noisy: true
  loaders: 0
  optimizer: AdamW
  lr: 1e-2
  fused: false
  delay: 0
  memory: null
train: {length: 3ep, batch_size: 12}
validate: {metric: val/loss}
checkpoint: {every: 1steps}
log: {every: 3steps}
workers: {gpus: 0}
