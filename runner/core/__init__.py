"""Settings, sample order and the run directory: everything that needs neither torch nor Ray."""
