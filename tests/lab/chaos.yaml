main: chaos_kit.py:main
name: run
params: {trainer: raw, data: indexed, lr: 1e-2}
train: {length: 100steps, batch_size: 11}
validate: {metric: val/loss, every: 5steps}
checkpoint: {every: 0.05s}
log: {every: 3steps}
guards: {hang: 3s}
workers: {gpus: 0, restarts: 20}   # faults may follow each other with no checkpoint between them
