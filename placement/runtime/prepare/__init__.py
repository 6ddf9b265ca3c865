"""What is done once to a component: checks, casts and its first load."""
