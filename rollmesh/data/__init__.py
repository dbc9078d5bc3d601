"""From data files to prompts and token ids."""
