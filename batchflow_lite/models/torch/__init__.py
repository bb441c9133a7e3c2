"""PyTorch modules as a pipeline's models. Nothing here imports TensorFlow."""

from batchflow_lite.errors import import_extra

import_extra("torch", "torch")

from batchflow_lite.models.torch.model import TorchModel  # noqa: E402

__all__ = ["TorchModel"]
