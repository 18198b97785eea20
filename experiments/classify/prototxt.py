"""A Caffe solver.prototxt as a layer of the config. protobuf does the parsing."""

import warnings
from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import runner

# With Caffe's defaults.
SOLVER = {
    "type": "SGD", "base_lr": 0.0, "lr_policy": "", "max_iter": 0, "power": 0.0, "gamma": 0.0, "stepsize": 0,
    "stepvalue": [], "momentum": 0.0, "momentum2": 0.999, "rms_decay": 0.99, "delta": 1e-8, "weight_decay": 0.0,
    "regularization_type": "L2",
}  # fmt: skip
RUN = {
    "clip_gradients": -1.0, "iter_size": 1, "display": 0, "average_loss": 1, "test_interval": 0,
    "test_initialization": True, "snapshot": 0, "random_seed": -1,
}  # fmt: skip
OLD_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
USED_BY = {
    "momentum": ("SGD", "Nesterov", "AdaDelta", "Adam"), "momentum2": ("Adam",), "rms_decay": ("RMSProp",),
    "delta": ("AdaGrad", "RMSProp", "AdaDelta", "Adam"), "gamma": ("step", "multistep", "exp", "inv", "sigmoid"),
    "power": ("inv", "poly"), "stepsize": ("step", "sigmoid"), "stepvalue": ("multistep",),
}  # fmt: skip
LEAST = {"max_iter": 1, "iter_size": 1, "display": 0, "test_interval": 0, "snapshot": 0, "base_lr": 0}
INSTEAD = {
    "test_iter": "each validation scores the whole set",
    "average_loss": "the logged loss is the mean since the last display",
    "solver_mode": "set workers.gpus",
    "snapshot_prefix": "set storage and name",
    "debug_info": "use --debug",
    "weights": "set init.from",
    **dict.fromkeys(("net", "net_param", "train_net", "test_net"), "the network is train.py's"),
}


def layer(file, batch_size):
    if file is None:
        return {}
    given, names = parse(file)
    for name in ("base_lr", "lr_policy", "max_iter"):
        if name not in given:
            raise runner.ConfigError(f"{file} has no '{name}', which a solver needs.")
    if "solver_type" in given:
        if "type" in given:
            raise runner.ConfigError(f"{file} has both 'type' and the older 'solver_type'. Keep one.")
        given["type"] = OLD_TYPES[given["solver_type"]]
    fields = SOLVER | RUN | given
    for name in names:
        if name in LEAST and fields[name] < LEAST[name]:
            raise runner.ConfigError(f"{file}: '{name}' is {fields[name]}, and must be at least {LEAST[name]}.")
        if name in USED_BY and not {fields["type"], fields["lr_policy"]} & set(USED_BY[name]):
            warnings.warn(f"{file}: '{name}' is used only by {', '.join(USED_BY[name])}.", stacklevel=1)
        elif name not in given or (name == "average_loss" and fields[name] != fields["display"]):
            reason = f": {INSTEAD[name]}" if name in INSTEAD else ""
            warnings.warn(f"{file}: '{name}' has no meaning here{reason}.", stacklevel=1)

    def period(name):
        return f"{fields[name]}steps" if fields[name] else None

    parts = fields["iter_size"]
    return {
        "params": {"solver": {name: fields[name] for name in SOLVER}},
        "train": {
            "batch_size": batch_size * parts,
            "micro_batch": batch_size if parts > 1 else None,
            # Caffe clips the sum of the parts' gradients, and the runner their mean.
            "clip": fields["clip_gradients"] / parts if fields["clip_gradients"] > 0 else None,
        },
        "validate": {
            "every": period("test_interval"),
            "at_start": fields["test_initialization"] and bool(fields["test_interval"]),
        },
        "checkpoint": {"every": period("snapshot") or "10min", "keep_every": period("snapshot")},
        "log": {"every": period("display")},
    } | ({"seed": fields["random_seed"]} if fields["random_seed"] >= 0 else {})


def parse(file):
    """The fields that are understood, and the names of all."""
    try:
        text = Path(file).read_text("utf-8-sig")
        message = text_format.Parse(text, _message(), allow_unknown_field=True)
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise runner.ConfigError(f"Cannot read the solver {file}: {error}") from None
    given = {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}
    return given, _names(text)


def _names(text):
    tokens, depth, names, before = text_format.Tokenizer(text.splitlines()), 0, [], ""
    while not tokens.AtEnd():
        if depth == 0 and tokens.token in (":", "{", "<") and before != ":":
            names.append(before)
        depth += (tokens.token in ("{", "<", "[")) - (tokens.token in ("}", ">", "]"))
        before = tokens.token
        tokens.NextToken()
    return dict.fromkeys(names)


def _message():
    field = descriptor_pb2.FieldDescriptorProto
    kinds = {str: field.TYPE_STRING, float: field.TYPE_DOUBLE, bool: field.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="solver.proto")
    old = file.enum_type.add(name="SolverType")
    for number, name in enumerate(OLD_TYPES):
        old.value.add(name=name.upper(), number=number)
    fields = file.message_type.add(name="Solver").field
    fields.add(name="solver_type", number=1, type=field.TYPE_ENUM, type_name=".SolverType")
    for number, (name, default) in enumerate((SOLVER | RUN).items(), 2):
        label = field.LABEL_REPEATED if default == [] else field.LABEL_OPTIONAL
        fields.add(name=name, number=number, type=kinds.get(type(default), field.TYPE_INT64), label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Solver"))()
