"""Frozen dataclasses that check themselves. Nothing here imports JAX."""
