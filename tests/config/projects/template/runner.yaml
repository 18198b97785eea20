main: runner.lightning:main
hydra: {config: configs/train.yaml, overrides: [experiment=wide, trainer=ddp]}
params: {paths: {root_dir: .}}
train: {batch_size: 16}
validate: {metric: val/acc}
