"""OpenAI-compatible sessions, in which an agent talks to the model token for token."""
