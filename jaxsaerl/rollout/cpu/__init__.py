"""What only makes rollouts faster on a CPU. Results are the same without it."""
