"""What only makes a policy act faster on a CPU. Results are the same without it."""
