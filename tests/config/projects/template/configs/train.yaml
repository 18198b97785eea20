# @package _global_

defaults:
  - _self_
  - data: blobs
  - model: mlp
  - callbacks: default
  - logger: null
  - trainer: default
  - paths: default
  - extras: default
  - hydra: default
  - experiment: null
  - optional local: default
  - debug: null

task_name: train
tags: [dev]
train: True
test: True
ckpt_path: null
seed: null
