extends: [config.yaml]
name: field-gpu
params:
  shrink: 2
  score_shrink: 1
  field: {levels: 12, table: 524288, finest: 512, cells: 64, samples: 192}
  decay: 0.9
stages:
  - {at: 2ep, params: {shrink: 1, opacity_weight: 1e-3}}
train: {length: 30ep, epoch_steps: 300, batch_size: 256}
