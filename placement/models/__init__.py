"""What is known of a model without building it. Nothing here imports torch."""
