extends: [base.yaml]
main: train.py:main
name: digits
params:
  width: 32
  lr: 3e-3
  decay: 0.85   # of the rate, each epoch
