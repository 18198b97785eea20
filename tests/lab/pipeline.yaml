main: pipeline.py:main
name: run
params: {trainer: raw, rows: 70, pool: 0, bad_row: -1, seed: 3}
train: {length: 2ep, batch_size: 12, drop_last: false}
checkpoint: {every: 1steps}
workers: {gpus: 0}
log: {every: 1steps}
