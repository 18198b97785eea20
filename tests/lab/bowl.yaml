main: bowl.py:main
params: {x: 0.0, y: 0.0, kind: a, fate: none, luck: 0, delay: 0, ballast: 1, loaders: 0}
train: {length: 6ep}   # of two steps
validate: {metric: val/loss}
checkpoint: {every: 1ep}
guards: {nonfinite: 2}
workers: {gpus: 0}
