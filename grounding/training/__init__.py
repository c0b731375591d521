"""The training loop and what it needs: gradients, the optimizer, checkpoints and validation."""
