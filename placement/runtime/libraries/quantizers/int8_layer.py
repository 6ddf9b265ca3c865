"""The layer of a weight that we quantise to int8. Importing this file imports bitsandbytes."""

from __future__ import annotations

import bitsandbytes as bnb
import torch


class Linear8bitLt(bnb.nn.Linear8bitLt):  # type: ignore[misc]
    """Takes any number of batch dimensions, as the `nn.Linear` that it replaces did.

    bitsandbytes' own takes at most two, and Krea 2 gives one of its layers three. The name
    is the same, since accelerate goes by it.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.dim() <= 3:
            output: torch.Tensor = super().forward(x)
            return output
        rows: torch.Tensor = super().forward(x.flatten(0, -2))
        return rows.view(*x.shape[:-1], self.out_features)
