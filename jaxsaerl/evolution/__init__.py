"""PE-SAERL: a search, an embedding and a surrogate assembled into a trainer."""
