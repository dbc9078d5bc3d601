"""The trainer's ranks, and how they work as one."""
