main: runner.lightning:main
params:
  model: {_target_: depthlab.DepthModel, lr: '${params.lr}'}
  trainer: {callbacks: [{_target_: depthlab.Preview, count: 10}]}
train: {batch_size: 8, micro_batch: auto, clip: 1.0}
validate: {every: 4ep, metric: val/delta1, mode: max}
checkpoint: {keep_best: 3}
