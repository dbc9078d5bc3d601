"""The ledger: the scheduler's state, and the rules that change it."""
