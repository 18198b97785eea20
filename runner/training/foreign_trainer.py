"""Refusing a transformers.Trainer that would train in the run's place, with no resume and no history."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from runner.common.errors import ConfigError
from runner.common.imported import once_imported
from runner.training import private

_MODULE = "transformers.trainer"
_RECIPE = """A transformers.Trainer has a loop of its own, which the runner can neither save nor resume. In its place:

    net.train()
    opt = torch.optim.AdamW(net.parameters(), lr=cfg.lr)
    data = DataLoader(train_dataset, collate_fn=data_collator)
    schedule = transformers.get_linear_schedule_with_warmup(opt, 0, run.total_steps(data))
    run.keep(net=net, opt=opt, schedule=schedule)
    run.validate("val", DataLoader(eval_dataset, collate_fn=data_collator), lambda batch: net(**batch))
    for batch in run.batches(data):
        run.update(opt, lambda batch: net(**batch), batch)
        schedule.step()

Its arguments become train.length, train.batch_size, train.micro_batch, train.precision and train.clip.
`runner export RUN -o FOLDER` then writes the model for from_pretrained."""


@contextlib.contextmanager
def refused(has_started: Callable[[], bool]) -> Iterator[None]:
    """Once the run `has_started`, a Trainer is the user's own tool, as for a probe in a validation."""
    with contextlib.ExitStack() as stack:

        def guard() -> None:
            trainer = sys.modules[_MODULE].Trainer
            train = trainer.train

            @functools.wraps(train)
            def guarded(*args: Any, **kwargs: Any) -> Any:
                if not has_started():
                    raise ConfigError(_RECIPE)
                return train(*args, **kwargs)

            stack.enter_context(private.method_replaced(trainer, "train", guarded))

        stack.enter_context(once_imported(_MODULE, guard))
        yield
