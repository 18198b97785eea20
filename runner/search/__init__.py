"""Deciding what a sweep does next. It uses Tune's searchers and schedulers, and needs no running Ray."""
