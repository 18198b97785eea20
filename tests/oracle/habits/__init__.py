"""The habits, by the part of a program that they change. Importing this fills `table.HABITS`."""

from oracle.habits import data, extras, hub, layers, lightning, loops, optimizers

__all__ = ["data", "extras", "hub", "layers", "lightning", "loops", "optimizers"]
