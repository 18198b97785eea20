extends: [base.yaml]
main: messy.py:main
params: {loaders: 1, once: false}
stages: [{at: 1steps, params: {delay: 0.001}}]
