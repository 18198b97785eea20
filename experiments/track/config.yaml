main: train.py:main
name: track
params:
  data: data/pets
  split: [0.62, 0.81]      # of the video: training ends at the first, and validation at the second
  clip: {frames: 12, every: 2, given: 3, window: 48, shrink: 3}   # of which the first boxes are given
  spotter:
    net: {_target_: nets.Spotter, width: 24}
    opt: {_target_: pytorch_optimizer.Lamb, lr: 2e-2, weight_decay: 1e-4}
  smoother:
    net: {_target_: nets.Smoother, width: 64}
    opt: {_target_: torch.optim.AdamW, lr: 3e-3}
  hidden_weight: 3.0       # that occluded frames reach by the end
  hard_share: 1.0          # of the global batch's clips, the worst of which make the smoother's loss
stages:
  - {at: 6ep, params: {hard_share: 0.75}}
per_machine: [params.data]
train: {length: 10ep, epoch_steps: 100, batch_size: 16, clip: 1.0}
validate: {every: 1ep, metric: pasted/iou_hidden, batch_size: 32}
checkpoint: {every: 1ep, at_start: true, keep_every: 5ep}
guards: {nonfinite: 5, bad_batches: 20}
log: {every: 50steps}
