"""`runner.trainable`: runs as the trials of a user's own `tune.Tuner`, which makes every decision."""
