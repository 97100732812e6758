"""What every part may use: errors, arrays, estimates, and the keys of saved states."""
