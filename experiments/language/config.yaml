main: train.py:main
name: language
params:
  data: data/shakespeare/input.txt
  model: {layers: 4, heads: 4, width: 128, context: 64, dropout: 0.0}
  lr: 2e-3
  warm_up: 100          # steps
  weight_decay: 0.1
  sample: {every: 500steps, characters: 300, temperature: 0.8}
per_machine: [params.data]
train: {length: 2000steps, batch_size: 12, micro_batch: 6, clip: 1.0}
validate: {every: 500steps, metric: val/loss, batch_size: 64}
log: {every: 50steps}
