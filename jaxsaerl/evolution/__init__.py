"""The parts that evolution adds to a search: the elite, the RL actor and `saerl`'s population."""
