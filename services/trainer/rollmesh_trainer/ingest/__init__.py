"""Ingest: receives groups from workers, validates them and writes them to the journal."""
