main: train.py:main
name: finetune
params:
  data: data/shakespeare-shards
  model: distilbert/distilgpt2      # or a folder
  lora: {r: 8, lora_alpha: 16, lora_dropout: 0.05, target_modules: [c_attn, c_proj, c_fc], fan_in_fan_out: true}
  context: 128          # tokens, beyond which a passage is cut off
  shuffle: 2000         # passages
  recompute: true       # activation checkpointing
  lr: 2e-3
  warm_up: 0.1          # of the steps
  sample: {every: 20steps, prompt: "ROMEO:\n", tokens: 40, temperature: 0.8}
per_machine: [params.data]
train: {length: 80steps, batch_size: 8, micro_batch: 4, clip: 1.0}
validate: {every: 80steps, at_start: true, metric: val/loss}
checkpoint: {every: 20steps, frozen: once}
log: {every: 10steps}
