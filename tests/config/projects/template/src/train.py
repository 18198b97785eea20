"""The project's own script, which the runner does not use."""

import os

import hydra
import lightning
from hydra.utils import instantiate

os.environ["PROJECT_ROOT"] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def each_of(group):
    return [instantiate(entry) for entry in (group or {}).values() if "_target_" in entry]


@hydra.main(version_base="1.3", config_path="../configs", config_name="train.yaml")
def main(cfg):
    if cfg.seed is not None:
        lightning.seed_everything(cfg.seed)
    trainer = instantiate(cfg.trainer, callbacks=each_of(cfg.get("callbacks")), logger=each_of(cfg.get("logger")))
    trainer.fit(instantiate(cfg.model), datamodule=instantiate(cfg.data), ckpt_path=cfg.ckpt_path)


if __name__ == "__main__":
    main()
