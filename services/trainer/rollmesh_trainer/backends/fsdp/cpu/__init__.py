"""Code that only makes a CPU faster."""
