"""Working out the commands of a shell script from its text. Nothing here runs anything."""
