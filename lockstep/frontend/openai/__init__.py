"""OpenAI's protocol: request schemas, and replies in its format."""
