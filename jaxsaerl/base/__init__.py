"""What every part may use: errors, arrays, estimates, and files."""
