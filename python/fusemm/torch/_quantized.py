"""The module by which `torch.save` files name `Quantized`. It is part of their format, wherever the class lives."""

import torch

from ._tensors.quantized import Quantized as Quantized

Quantized.__module__ = __name__
torch.serialization.add_safe_globals([Quantized])  # torch.load takes only the classes that it knows.
