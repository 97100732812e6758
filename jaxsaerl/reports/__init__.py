"""Tables, figures and a page from run folders. Nothing here imports JAX."""
