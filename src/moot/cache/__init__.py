"""Which page holds which tokens. Integers only."""
