"""What is known of a model without building it: its tensors and its traces."""
