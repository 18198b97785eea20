main: train.py:main
name: field
params:
  data: data/templeRing
  box: [[-0.023121, -0.038009, -0.091940], [0.078626, 0.121636, -0.017395]]   # that holds the object
  held_out: {val: [3, 9, 15], test: [6, 12]}    # places among the views that are present
  shrink: 8            # of the images that training sees
  score_shrink: 4      # of those that are scored
  rays: 16             # from each tile in a batch
  opacity_weight: 0.0  # against fog
  field: {_target_: field.Field, levels: 8, table: 32768, coarsest: 12, finest: 160, cells: 32, samples: 64}
  lr: {tables: 2e-2, mlps: 5e-3}
  decay: 0.82          # each epoch
stages:
  - {at: 2ep, params: {shrink: 4, opacity_weight: 1e-3}}
per_machine: [params.data]
train: {length: 14ep, epoch_steps: 100, batch_size: 64}
validate: {every: 2ep, metric: val/psnr, batch_size: 1}
checkpoint: {every: 1ep, keep_every: 7ep}
log: {every: 50steps}
