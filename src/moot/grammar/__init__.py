"""From a constraint to a token mask."""
