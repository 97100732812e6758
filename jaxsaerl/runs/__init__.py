"""The one training loop, the run folder, and the public functions built on them."""
