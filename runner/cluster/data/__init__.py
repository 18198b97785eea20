"""Ray Data for a worker: a Ray to run on, the execution of a data set, and a word about any long wait."""
