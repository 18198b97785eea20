"""Building the parts of an attempt, and handing each what it uses."""

from dataclasses import dataclass

from runner.checkpoint.state import State
from runner.checkpoint.unkept import Unkept
from runner.data.cache import Residence
from runner.data.micro_batching import MicroBatching
from runner.data.several import OneOrSeveral
from runner.data.training_data import TrainingData
from runner.distributed.ddp import DataParallel
from runner.distributed.fsdp import FullySharded
from runner.distributed.parallelism import Parallelism
from runner.distributed.virtual import VirtualWorkers
from runner.storage import open_store
from runner.training import compile
from runner.training.between_steps import BetweenSteps
from runner.training.checkpoints import Checkpoints
from runner.training.context import Context
from runner.training.guards import StepGuard
from runner.training.logbook import Logbook
from runner.training.loop import Loop
from runner.training.loop_state import LoopState
from runner.training.observers import Observers
from runner.training.progress import Progress
from runner.training.resume import Resume, begin
from runner.training.slicing import Slicing
from runner.training.stages import Stages
from runner.training.user_view import UserView
from runner.training.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a trainer is built from. Only `Worker`, `Run` and Lightning's `fit` see it whole."""

    context: Context
    resume: Resume
    progress: Progress
    stages: Stages
    guard: StepGuard
    parallelism: Parallelism
    slicing: Slicing | None  # under train.virtual_workers
    state: State
    data: TrainingData
    micro_batching: MicroBatching
    unkept: Unkept
    logbook: Logbook
    validation: Validation
    checkpoints: Checkpoints
    observers: Observers
    between_steps: BetweenSteps
    view: UserView
    loop: Loop


def assemble(context: Context, cfg_class: type | None) -> Parts:
    """`cfg_class` is the class that `main` declares for its `cfg`, if any."""
    job, settings = context.job, context.settings
    resume, items = begin(context)

    progress = Progress(settings, resume.saved)
    stages = Stages(job.config, cfg_class, open_store(job.predicts_from or job.location))
    guard = StepGuard(settings, context.group, had_bad_step=context.has_met("nonfinite"))
    module_order = resume.saved.get("module_order", False) if resume.saved else True
    parallelism = _parallelism(context, guard, module_order)
    compiler = compile.apply if settings.train.compile and not job.debug else None
    state = State(parallelism, resume.beginning(items), stages.cfg, compiler)

    options = resume.data_options()
    residence = Residence(context.device, context.room_for_data)
    data = OneOrSeveral(job.config, parallelism.data_group, progress.clock, state, residence, options)
    slices = settings.train.virtual_workers
    micro_batching = MicroBatching(
        lambda: data.settings.train.micro_batch, context.failures, slices or data.group.world_size
    )
    if resume.saved:
        guard.load_state_dict(resume.saved["guards"])
        data.restore(resume.saved["cursor"], resume.saved["batch_size"])

    unkept = Unkept(state, lambda: list(vars(data.source).values()) if data.source else None)
    logbook = Logbook(context, progress.clock, resume, guard)
    validation = Validation(context, progress, resume, state, logbook)
    loop_state = LoopState(context, state, progress, data, stages, guard, logbook, validation, module_order)
    checkpoints = Checkpoints(loop_state, resume, unkept)
    observers = Observers()
    slicing = Slicing(context, state) if slices else None
    if slicing:
        observers.add(slicing)
    between_steps = BetweenSteps(context, progress, observers, logbook, validation, checkpoints)
    view = UserView(context, progress, resume, validation)
    loop = Loop(
        context=context,
        progress=progress,
        resume=resume,
        state=state,
        stages=stages,
        data=data,
        micro_batching=micro_batching,
        guard=guard,
        unkept=unkept,
        logbook=logbook,
        validation=validation,
        checkpoints=checkpoints,
        between_steps=between_steps,
        observers=observers,
    )
    return Parts(
        context=context,
        resume=resume,
        progress=progress,
        stages=stages,
        guard=guard,
        parallelism=parallelism,
        slicing=slicing,
        state=state,
        data=data,
        micro_batching=micro_batching,
        unkept=unkept,
        logbook=logbook,
        validation=validation,
        checkpoints=checkpoints,
        observers=observers,
        between_steps=between_steps,
        view=view,
        loop=loop,
    )


def _parallelism(context: Context, guard: StepGuard, module_order: bool) -> Parallelism:
    """It asks the guard whether this rank's batch has failed, and then sends NaN."""
    if context.group.mesh is not None:
        return FullySharded(context.group, guard, context.settings.train)
    reentrant = True if context.has_met("reentrant") else None
    if slices := context.settings.train.virtual_workers:
        return VirtualWorkers(context.group, guard, slices, reentrant=reentrant)
    return DataParallel(context.group, guard, module_order=module_order, reentrant=reentrant)
