extends: [config.yaml]
name: language-gpu
params:
  lr: 1e-3
  model: {layers: 6, heads: 6, width: 384, context: 256, dropout: 0.2}
train: {length: 5000steps, batch_size: 64, micro_batch: auto, precision: bf16}
validate: {every: 250steps}
