"""Takes a rank from its options to its first step."""
