"""Ordinary programs, run with and without the runner, whose results must agree.

`programs.py` is the program that every trial starts from, and `habits/` has the ways in which real programs differ
from it. `plain.py` and `stock.py` run a program with no runner code, `judge.py` runs it through the runner and
compares, and `bench.py` is the process in which both happen. `plans.py` chooses the trials.

Further trials, as `python tests/oracle --help` explains:

    .venv/bin/python tests/oracle combinations 1000 3000
    .venv/bin/python tests/oracle alone plateau batch-norm
"""
