"""The joint model, the batches that it reads, and building and saving it."""
