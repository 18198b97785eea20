# Later layers add keys and change earlier ones. To change a layer, extend this file and then the other layer.
extends: [default.yaml, 'machine/${env:MACHINE,cpu}.yaml', model/resnet18.yaml, dataset/middlebury.yaml]
name: depth
params:
  lr: 1e-3
train: {length: 20ep}
