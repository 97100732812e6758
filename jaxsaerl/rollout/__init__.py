"""Collectors, which play policies in compiled (gymnax, Brax) or pooled (EnvPool) environments."""
