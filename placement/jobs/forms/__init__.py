"""The forms that a job comes in: how each gives its settings, spells advice, and is rewritten."""
