"""What a worker tells its watchdog."""

import dataclasses
import json
from dataclasses import dataclass

from runner.common import processes
from runner.watchdog.output import OutputFiles


@dataclass(frozen=True)
class Orders:
    """Whom to watch, for how long to wait, and who else is there to act."""

    location: str
    attempt: int
    rank: int
    world_size: int
    node: str  # empty unless the worker is Ray's
    pid: int
    thread: int  # Python's id of the thread that trains
    hang: float | None
    startup: float | None
    supervised: bool  # the command is the worker's parent, and reports its death
    interrupt: bool  # the worker is the driver too, so ask before killing
    # Descriptors that are shared with the worker.
    heartbeat: int
    dump: int  # where the worker writes its stacks
    memory: int  # what a watchdog leaves for the one that replaces it
    output: OutputFiles
    caught: int | None = None  # the numbers of the signals that it has caught, where it is the driver too
    lease: str | None = None  # that the attempt was begun under
    answering_thread: int = 0  # the system's id of the worker's thread that serves the watchdog
    stands_in_for: int | None = None  # in a standby, the first watchdog's process

    @property
    def may_end(self) -> bool:
        """False for a worker in a thread of the user's own process."""
        return bool(self.node) or self.supervised or self.interrupt

    def descriptors(self) -> list[int]:
        caught = [] if self.caught is None else [self.caught]
        return [self.heartbeat, self.dump, self.memory, *caught, *self.output.descriptors()]

    def command(self) -> list[str]:
        return processes.helper("runner.watchdog.monitor", self.to_json())

    def with_descriptors(self, numbers: list[int]) -> "Orders":
        """For a process in which `descriptors` have these numbers."""
        new = dict(zip(self.descriptors(), numbers, strict=True))
        output = OutputFiles(
            log=new[self.output.log],
            native=[new[each] for each in self.output.native],
            terminals=[new[each] for each in self.output.terminals],
            position=new[self.output.position],
        )
        return dataclasses.replace(
            self,
            heartbeat=new[self.heartbeat],
            dump=new[self.dump],
            memory=new[self.memory],
            output=output,
            caught=None if self.caught is None else new[self.caught],
        )

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Orders":
        fields = json.loads(text)
        fields["output"] = OutputFiles(**fields["output"])
        return cls(**fields)
