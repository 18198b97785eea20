main: tiny.py:main
params: {lr: 1e-2}
train: {length: 20steps, batch_size: 32}
validate: {every: 20steps, metric: val/loss}
workers: {gpus: 0}
