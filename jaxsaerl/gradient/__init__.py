"""The baselines that follow a policy gradient: PPO and A3C."""
