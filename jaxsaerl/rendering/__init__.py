"""Films of trained policies, drawn with Pillow so that they need no display."""
