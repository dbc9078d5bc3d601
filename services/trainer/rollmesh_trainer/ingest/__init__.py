"""How groups reach the journal."""
