extends: [config.yaml]
name: detect-gpu
params:
  size: [480, 640]
  anchors: [[32, 48], [80, 112], [168, 240]]
train: {length: 80ep, batch_size: 16, precision: bf16}
