"""Drives the real ledger and journal through seeded histories, beside a model of their rules."""
