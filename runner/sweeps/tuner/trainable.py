"""`runner.trainable`, and the Ray that starts for a script that has none."""

import atexit
import contextlib
import re
from typing import TYPE_CHECKING

from runner.cluster import connection
from runner.common import log
from runner.config import sources
from runner.config.load import Config
from runner.config.merge import Overrides
from runner.device import torch_version

if TYPE_CHECKING:
    from ray import tune

_started = contextlib.ExitStack()  # the embedded Ray, which lasts as long as the one that Tune starts would


def trainable(config: sources.Source, overrides: Overrides = ()) -> "type[tune.Trainable]":
    """Make a trainable for Ray Tune's own `Tuner`, from anything that `train` takes.

    Each trial is a run, with the keys of `param_space` as overrides. It reports each validation, with `step`, `epoch`
    and `run`, and gives Tune a checkpoint of it. Raises ConfigError.
    """
    draft = sources.draft(config, overrides)
    from runner.sweeps import private
    from runner.sweeps.tuner.actor import RunTrainable
    from runner.sweeps.tuner.template import Template

    with log.scope():
        connection.refuse_ray_client()
        template = Template.of(draft)
        torch_version.warn_if_untested()
    private.before_tune_starts_ray(lambda: _start_embedded(template.example))
    # Tune names the experiment after the class, and a restore needs the same name.
    name = re.sub(r"\W", "_", draft.file.stem)
    return type(name, (RunTrainable,), {"template": template, "__module__": __name__})


def _start_embedded(config: Config) -> None:
    """In the place of a stock Ray, which listens on the network, calls the cloud and imports torch for each trial."""
    _started.close()  # one that the script has shut down
    runs = max(1, connection.local_room(config.workers) // config.workers.most)
    _started.enter_context(connection.connected(config, runs, for_a_tuner=True))
    atexit.register(_started.close)
