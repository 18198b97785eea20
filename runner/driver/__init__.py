"""The process that the user started: it decides what to run and where, and reports how it went."""
