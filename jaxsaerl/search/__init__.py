"""PE-SAERL's parts, with their states: searches, embeddings and surrogates."""
