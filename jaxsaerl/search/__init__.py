"""Search strategies, as evosax algorithms."""
