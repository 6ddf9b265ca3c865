"""Reading live modules: their tensors, blocks and hooks, and what is attached to them."""
