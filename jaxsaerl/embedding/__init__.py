"""From a policy to a short vector, and back."""
