"""Every kernel in plain PyTorch: the definition that the fast ones are tested against."""
