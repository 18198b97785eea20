# @package _global_

defaults:
  - override /logger: csv

tags: [blobs, wide]
seed: 12345

trainer:
  gradient_clip_val: 0.5

model:
  net:
    width: 32

logger:
  wandb:
    tags: ${tags}
