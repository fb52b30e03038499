"""What all protocols share: one neutral request goes in, and ordered events come out."""
