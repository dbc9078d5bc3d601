"""Strikes real meshes with seeded faults, times their recovery, and audits what they trained."""
