"""The calling conventions of reward functions, ours and other systems'."""
