"""Meta-RL: MAML with TRPO, and exploration by noise in parameter space (PSNE and ESNPS)."""
