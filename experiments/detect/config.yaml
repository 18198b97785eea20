main: train.py:main
name: detect
params:
  data: data/bccd
  classes: null        # by default, the names that the labels use
  size: [240, 320]     # that images are resized to: height and width
  anchors: [[16, 24], [40, 56], [84, 120]]    # sizes in those pixels, at strides 8, 16 and 32
  ratios: [0.7, 1.0, 1.4]
  lr: 1e-3
  weight_decay: 0.05
  zoom: 0.25           # the most that augmentation shrinks or enlarges an image
  nms: {threshold: 0.02, overlap: 0.5, most: 100}
per_machine: [params.data]
init: {from: 'hf://timm/resnet18.a1_in1k/model.safetensors', into: net.backbone}
train: {length: 16ep, batch_size: 8, clip: 10}
validate: {every: 2ep, metric: val/map50, mode: max}
