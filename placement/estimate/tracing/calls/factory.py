"""Making the tensors that a traced call is given."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from placement.models.trace_settings import Sizes

Inputs = dict[str, Any]


@attrs.frozen
class InputFactory:
    """The sizes of one call. Calling it with a shape makes a tensor for that call."""

    sizes: Sizes
    dtype: torch.dtype
    device: torch.device
    masks_on_host: bool = False
    """For a model that reads its masks' values, which the meta device does not have."""

    def __call__(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def mask(self, *shape: int) -> torch.Tensor:
        """One that hides nothing."""
        device = "cpu" if self.masks_on_host else self.device
        return torch.ones(shape, dtype=torch.bool, device=device)

    def rotary(self, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The cosines and sines of rotary positions, which pipelines keep in fp32."""
        make = attrs.evolve(self, dtype=torch.float32)
        return make(*shape), make(*shape)

    def indices(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.long, device=self.device)
