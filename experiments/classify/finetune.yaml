extends: [config.yaml]
name: classify-finetune
init: {from: runs/classify@best, skip: [net.head.3]}
params:
  freeze: true
  solver: {type: Nesterov, base_lr: 3e-3, lr_policy: step, gamma: 0.1, stepsize: 200, max_iter: 300}
validate: {every: 100steps}
