"""The torch code that the sampler and the trainer share."""
