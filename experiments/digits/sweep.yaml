config: config.yaml
name: digits-sweep
overrides: {workers.count: 1, train.length: 9ep}
trials: 24
search: optuna
scheduler: {kind: asha, after: 1ep}
keep_best: 3
start: [{params.lr: 3e-3, params.width: 32, params.decay: 0.85}]   # the config's own values
space:
  params.lr: {loguniform: [1e-4, 1e-1]}
  params.width: {choice: [8, 16, 32]}
  params.decay: {uniform: [0.6, 1.0]}
