"""A loader that Accelerate has prepared. The runner divides the batches itself, as it does for a DistributedSampler."""

from typing import Any

from torch.utils.data import DataLoader

_KEPT = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers",
)  # fmt: skip


def is_prepared(loader: object) -> bool:
    return _is(loader, "DataLoaderShard") or _is(loader, "DataLoaderDispatcher")


def undivided(loader: Any) -> DataLoader[Any]:
    """As it was before it was cut into one share for each process."""
    options = {name: getattr(loader, name) for name in _KEPT}
    if _is(loader.batch_sampler, "BatchSamplerShard"):
        return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler.batch_sampler, **options)
    if _is(loader.sampler, "BatchSamplerShard"):
        return DataLoader(loader.dataset, loader.batch_size, sampler=loader.sampler.batch_sampler, **options)
    if _is(loader.dataset, "IterableDatasetShard"):
        share = loader.dataset
        return DataLoader(share.dataset, share.batch_size, drop_last=share.drop_last, **options)
    return loader


def _is(thing: object, name: str) -> bool:
    return (type(thing).__module__, type(thing).__name__) == ("accelerate.data_loader", name)
