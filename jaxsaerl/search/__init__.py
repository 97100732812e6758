"""The parts of evolution, with their states: searches, embeddings, surrogates and the elite."""
