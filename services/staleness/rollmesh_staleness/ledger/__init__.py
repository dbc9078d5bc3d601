"""The ledger: capacity tokens, versions and holds."""
