"""Initialising the adapters of the peft library, which the model around them knows nothing of."""

from typing import Any

from torch import nn

from runner.common.errors import ConfigError


def of(layer: nn.Module) -> list[nn.Module]:
    """The children that are adapters, if it is one of peft's layers."""
    names = getattr(type(layer), "adapter_layer_names", ())
    return [child for name, child in layer.named_children() if name in names]


def initialise(layer: Any, configs: dict[str, Any]) -> None:
    """`configs` is the model's `peft_config`, by adapter."""
    ways = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
    is_plain_lora = ways and all(way in (True, False, "gaussian") for way in ways.values())
    if not is_plain_lora or not hasattr(layer, "reset_lora_parameters"):
        raise ConfigError(
            f"peft's {type(layer).__name__} cannot be initialised from the meta device. Only LoRA can, with its "
            "default or gaussian weights. Build the model outside the meta device, or load the adapter with init.from."
        )
    for name, way in ways.items():
        layer.reset_lora_parameters(name, way)
