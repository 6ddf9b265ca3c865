"""The names that makers, ComfyUI and llama.cpp give to a model's weights. No tensor is read."""
