"""Advantages, losses and the objective that sums them."""
