"""Architectures and weight loading."""
