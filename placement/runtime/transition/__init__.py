"""The one path that every change of state takes, from a request to the copies."""
