"""The live page: what it shows of runs, sweeps and jobs, and what it does to them."""
