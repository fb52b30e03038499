"""The parts of speculative decoding that need no model: n-gram drafts, and how many to use."""
