main: loading.py:main
name: run
params:
  form: indexed     # or stream, or shards
  loaders: 2
  start: fork
train: {length: 1ep, batch_size: 12, shuffle: false}
checkpoint: {every: 1steps}
log: {every: 3steps}
workers: {gpus: 0}
