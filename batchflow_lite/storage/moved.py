"""Where the classes and functions are now that older files name in their pickles, such as a user's base class."""

from __future__ import annotations

_MODULES = {
    "images.moving": "images.geometric",
    "images.painting": "images.color",
    "models.protocol": "models.base",
    "models.tf.architectures": "models.tf.zoo",
    "models.tf.layouts": "models.tf.blocks.conv_block",
    "models.tf.settings": "models.tf.config",
    "parallel.turns": "parallel.ordering",
    "pipeline.combining": "pipeline.steps.combining",
    "pipeline.model_steps": "pipeline.steps.models",
    "pipeline.model_store": "pipeline.steps.declarations",
    "pipeline.steps": "pipeline.steps.actions",
    "pipeline.table_steps": "pipeline.steps.columns",
    "pipeline.variables": "pipeline.steps.declarations",
}
_NAMES = {
    ("images.moving", "Moving"): "GeometricActions",
    ("images.painting", "Painting"): "ColorActions",
    ("parallel.turns", "Absent"): "Unavailable",
    ("pipeline.steps", "Call"): "CallStep",
}


def current_name(module: str, name: str) -> tuple[str, str]:
    package, _, inner = module.partition(".")
    if package != "batchflow_lite" or inner not in _MODULES:
        return module, name
    owner, dot, member = name.partition(".")
    return f"{package}.{_MODULES[inner]}", _NAMES.get((inner, owner), owner) + dot + member
