"""Whole episodes of a population: compiled (gymnax, Brax) or pooled (EnvPool)."""
