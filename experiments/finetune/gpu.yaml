extends: [config.yaml]
name: finetune-gpu
params:
  lr: 1e-3
  sample: {every: 200steps, tokens: 120}
train: {length: 1000steps, batch_size: 32, micro_batch: auto, precision: bf16}
validate: {every: 100steps}
checkpoint: {every: 100steps}
log: {every: 20steps}
