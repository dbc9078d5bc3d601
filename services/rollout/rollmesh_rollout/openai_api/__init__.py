"""The OpenAI-compatible API through which an agent calls the model. Token ids are kept exact."""
