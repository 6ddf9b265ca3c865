"""Flags, states, plans and the rules that the dry run and the Placer share. No torch."""
