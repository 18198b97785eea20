main: train.py:main
name: classify
computed: {_target_: prototxt.layer, file: '${params.prototxt}', batch_size: '${train.batch_size}'}
params:
  data: /usr/share/datasets/fashion-mnist
  prototxt: null      # a Caffe solver file, whose fields then replace the solver and the periods below
  held_out: 5000      # of the training images, for validation
  freeze: false       # train only the dense layers
  solver:
    type: Adam
    base_lr: 1e-3
    lr_policy: poly
    max_iter: 3500
    power: 1.0
    gamma: 0.0
    stepsize: 0
    stepvalue: []
    momentum: 0.9
    momentum2: 0.999
    rms_decay: 0.99
    delta: 1e-8
    weight_decay: 0.0
    regularization_type: L2
per_machine: [params.data, params.prototxt, params.solver.max_iter]   # so that a higher max_iter continues the run
train: {length: '${params.solver.max_iter}steps', batch_size: 128}
validate: {every: 500steps, at_start: true, metric: val/acc, batch_size: 500}
checkpoint: {every: 500steps, at_start: true}
log: {every: 100steps}
