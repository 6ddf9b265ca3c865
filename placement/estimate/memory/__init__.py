"""One phase's memory: the weights and where they are, optimizer state, and activations."""
