main: runner.lightning:main
extends: [{file: config.yaml, under: params}]
train: {shuffle: false}
validate: {metric: val_loss}
