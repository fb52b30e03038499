"""What a forward pass leaves behind, so that the cross-check can tell whether it was right."""
