"""Finding tensors in live modules, and selecting, moving, streaming and loading them."""
