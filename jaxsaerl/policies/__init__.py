"""Flax networks, their flat vectors, and the fast form in which they act."""
