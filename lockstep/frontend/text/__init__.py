"""Between text and tokens: tokenizer, chat templates, detokenizing and stop strings."""
