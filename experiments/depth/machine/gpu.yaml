extends: [cpu.yaml]
params: {loaders: 4}
train: {precision: bf16}
