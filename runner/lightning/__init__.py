"""Training an unmodified LightningModule. `main: runner.lightning:main` needs no Python of your own."""

from typing import TYPE_CHECKING, Any

from runner.config.instantiate import instantiate, placing_errors
from runner.config.params import foreign_of

if TYPE_CHECKING:
    from runner.training.run import Run


def main(run: "Run", cfg: Any) -> None:
    """Builds `params.model`, `params.data` and `params.trainer`, and fits.

    Where there is a `params.datamodule`, it is built instead, and `params.data` is free to be a path.
    """
    foreign = foreign_of(cfg)
    if foreign.lightning:
        from runner.lightning import from_config

        with placing_errors(cfg):
            module, data, arguments = from_config.build(cfg, foreign)
        run.fit(module, data, **arguments)
        return
    names = ("model", "datamodule" if "datamodule" in cfg else "data", "trainer")
    model, data, trainer = (instantiate(cfg[name]) if name in cfg else None for name in names)
    run.fit(model, data, **trainer or {})
