"""OpenAI's protocols: chat completions, text completions and responses."""
