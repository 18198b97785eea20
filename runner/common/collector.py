"""Keeping Python's garbage collector away from the objects that imports have made."""

import gc

_has_frozen = False


def freeze() -> None:
    """No later collection walks the objects that exist now, here or in a fork."""
    global _has_frozen
    gc.freeze()
    _has_frozen = True


def age_live_objects() -> None:
    """Move them to the collector's oldest generation, or the first steps would walk all of torch on its way there."""
    # Frozen objects are out of its way already. Counting them is itself a walk, which takes longer than a small trial.
    if _has_frozen or gc.get_freeze_count():
        return
    gc.collect(0)
    gc.freeze()
    gc.unfreeze()
