main: shown.py:main
params: {logs: plain, hangs: false, spins: false, delay: 0, score: 0.9, gap: 0.1, lr: 0.01, a: 0, b: 0, c: 0, d: 0, e: 0}
train: {length: 2ep, batch_size: 4, shuffle: false}   # of five steps
validate: {metric: val/acc}
checkpoint: {every: 1ep}
log: {every: 1steps}
workers: {gpus: 0}
