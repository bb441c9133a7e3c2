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
#: Those that have a new name, or that went elsewhere than the rest of their module.
_NAMES = {
    ("images.moving", "Moving"): ("images.geometric", "GeometricActions"),
    ("images.painting", "Painting"): ("images.color", "ColorActions"),
    ("models.tf.config", "WatchedConfig"): ("models.config", "WatchedConfig"),
    ("models.tf.settings", "WatchedConfig"): ("models.config", "WatchedConfig"),
    ("parallel.turns", "Absent"): ("parallel.ordering", "Unavailable"),
    ("pipeline.steps", "Call"): ("pipeline.steps.actions", "CallStep"),
    ("pipeline.table_steps", "Stack"): ("pipeline.steps.stacking", "Stack"),
}


def current_name(module: str, name: str) -> tuple[str, str]:
    package, _, inner = module.partition(".")
    if package != "batchflow_lite" or not inner:
        return module, name
    owner, dot, member = name.partition(".")
    inner, owner = _NAMES.get((inner, owner), (_MODULES.get(inner, inner), owner))
    return f"{package}.{inner}", owner + dot + member
