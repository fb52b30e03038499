"""OpenAI's protocol: request schemas, preprocessing, and responses in its format."""
