extends: [base.yaml]
main: runner.lightning:main
params:
  model:
    _target_: lit.Model
    noisy: ${params.noisy}
    optimizer: ${params.optimizer}
    lr: ${params.lr}
    fused: ${params.fused}
    delay: ${params.delay}
    memory: ${params.memory}
    tags: [small, {depth: 2}]
  data:
    _target_: lit.Data
    size: ${params.size}
    val_size: ${params.val_size}
    noisy: ${params.noisy}
    loaders: ${params.loaders}
