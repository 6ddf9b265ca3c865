"""Tables and pages. Nothing here imports torch."""
