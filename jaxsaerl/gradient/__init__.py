"""The parts that PPO and A3C share: a stochastic policy with values, and advantages."""
