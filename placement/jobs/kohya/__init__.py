"""sd-scripts and musubi-tuner, which share most of their settings."""
