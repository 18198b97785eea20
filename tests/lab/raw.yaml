extends: [base.yaml]
main: raw.py:main
