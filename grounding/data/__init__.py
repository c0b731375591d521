"""From a config's sources to batches: preparation, the image cache, the loader and checks before training."""
