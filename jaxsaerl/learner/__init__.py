"""Gradient learners: the off-policy ones with their replay buffer, and PPO's and A3C's agent."""
