"""The position in the training data, as each checkpoint stores it."""

from dataclasses import dataclass, field
from typing import Any

FIRST_RULES = 1
SECOND_RULES = 2
THIRD_RULES = 3
PRESENT_RULES = 4


@dataclass
class Cursor:
    """A lap is one time through the data: an epoch, unless `train.epoch_steps` is set."""

    lap: int = 0
    offset: int = 0  # global batches handed out in this lap
    drawn: list[Any] | None = None  # a custom sampler's lap, which a later draw might not repeat
    state: Any = None  # a stateful iterable's, after the last batch handed out
    sharded: bool | None = None  # whether each rank has data of its own
    # The first release stored only the fields above.
    rules: int | None = None  # of seeding and order, which a run keeps for life
    own_seeds: bool | None = None  # whether a stream that is stated to be per rank is read with each rank's own
    lap_state: Any = None  # `state` as this lap began
    stream: str | None = None  # the class that `state` is for, since the next epoch may have another
    first_state: int | None = None  # a fingerprint of the stream's before it was read
    was_left_early: bool = False  # the last lap
    processes: int | None = None  # the loader processes that a stream's lap began with, on which its order depends
    loaders: list[dict[str, Any]] = field(default_factory=list)  # where there are several, the cursor of each
    ended: list[int] = field(default_factory=list)  # and which of them have run out in this lap
    next_batch: int | None = None  # a stream's fingerprint, by which a resume knows that it is in the right place
    lap_generators: dict[str, Any] = field(default_factory=dict)  # a stream's own, as this lap began
    state_generators: dict[str, Any] = field(default_factory=dict)  # and when `state` was taken
    before_epoch: dict[str, Any] = field(default_factory=dict)  # these three are described in `carried.py`
    generators: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)  # a sampler's, or a stream's as its lap began
    lengths: list[int] = field(default_factory=list)  # an indexed set's, as the epoch began and at the save
    columns: list[int] = field(default_factory=list)  # fingerprints of its rows: as the run began, and at those times
    recipe: dict[str, Any] | None = None  # in the place of `drawn`, as `redrawing.py` describes
    table: str | None = None  # the name of the sampler's weights or indices that the run's directory holds
    loader_size: list[int] | None = None  # Lightning's loader's batch_size, and the workers that it was made for
    sizes: list[list[int]] = field(default_factory=list)  # of the lap's global batches, each as [first offset, size]

    @property
    def has_first_rules(self) -> bool:
        return self.rules == FIRST_RULES

    @property
    def always_has_table(self) -> bool:
        """A set of any length is shuffled as a table."""
        return self.rules in (FIRST_RULES, SECOND_RULES)

    @property
    def draw(self) -> object:
        """What a sampler has drawn for this lap, in either form. None if none has."""
        return self.recipe or self.drawn

    @property
    def has_older_loaders(self) -> bool:
        """A stream with state is read in the worker itself, and torchdata's samplers are taken for the user's."""
        return self.rules in (FIRST_RULES, SECOND_RULES)

    @property
    def mistook_later_loaders(self) -> bool:
        """The release that began the run missed some changes that a program makes to its loaders between epochs."""
        return self.rules in (FIRST_RULES, SECOND_RULES, THIRD_RULES)

    @property
    def latest_size(self) -> int:
        """The global batch that was last asked for. Zero where that is not known, or the data has ready batches."""
        return self.sizes[-1][1] if self.sizes else 0

    def size_at(self, offset: int) -> int:
        """Of that global batch of the lap. Zero where the data has ready batches."""
        return next(size for first, size in reversed(self.sizes) if first <= offset)

    def next_lap(self) -> None:
        self.lap += 1
        self.offset = 0
        self.drawn = None
        self.recipe = None

    def restart_lap(self) -> None:
        """For data that is divided in another way than it was."""
        self.offset = 0
        self.drawn = None
        self.recipe = None
        self.table = None
        self.state = None
        self.lap_state = None
        self.next_batch = None
        self.sharded = None
        self.own_seeds = None
        self.lengths = []
        self.columns = []
        self.attributes = {}
