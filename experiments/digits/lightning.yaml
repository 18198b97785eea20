extends: [base.yaml]
main: runner.lightning:main
name: digits-lightning
params:
  model: {_target_: digits_module.Classifier, width: 32, lr: 3e-3, decay: 0.85}
  data: {_target_: digits_module.Digits}
