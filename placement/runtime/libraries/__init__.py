"""What is special about one library, a file each. None imports its library until it meets it."""
