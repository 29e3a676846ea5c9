"""The `moot` command."""
