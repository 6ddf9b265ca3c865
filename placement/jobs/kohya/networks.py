"""The denoisers for which kohya's trainers have code of their own, by what a token takes there.

Each figure is the slope of a LoRA step's peak over its tokens, between two sizes of image, in the
trainer itself on the null CUDA device. The line goes through zero to within 0.13 GiB, except where
a caption has figures of its own. docs/measurements.md has the method.
"""

from __future__ import annotations

from placement.estimate.habits import HiddenStates, Network

_WAN_CAPTION = 512

WAN_1_3B = Network(1536, HiddenStates(30, 48, 1018, 50), HiddenStates(0, 2, 105), _WAN_CAPTION)
WAN_14B = Network(5120, HiddenStates(40, 35, 1072, 37), HiddenStates(0, 4, 161), _WAN_CAPTION)
WAN_2_2 = Network(5120, HiddenStates(40, 63, 1733, 65), HiddenStates(0, 4, 161), _WAN_CAPTION)
"""Each token has six time embeddings in fp32, and each block adds its own six to them."""
QWEN_IMAGE = Network(3072, HiddenStates(60, 43, 1972))
Z_IMAGE = Network(3840, HiddenStates(30, 27, 887))
Z_IMAGE_MASKED = Network(3840, HiddenStates(60, 30, 972))
"""The mask for a batch of captions turns what goes from block to block into fp32."""
FLUX_1 = Network(3072, HiddenStates(57, 37, 1309, 53))
FLUX_2_DEV = Network(6144, HiddenStates(56, 42, 1491))
FLUX_2_KLEIN_4B = Network(3072, HiddenStates(25, 42, 667))
FLUX_2_KLEIN_9B = Network(4096, HiddenStates(32, 42, 856))
KREA_2 = Network(6144, HiddenStates(28, 36, 823), HiddenStates(28, 437, 2088))
"""A caption comes as twelve layers of its encoder, through blocks that are not checkpointed."""
