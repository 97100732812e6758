"""Meta-RL on a family of tasks: its rollouts, its models, and the ways to adapt them."""
