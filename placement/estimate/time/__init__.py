"""One step of the optimizer: its work, its copies, and the time that they take on a card."""
