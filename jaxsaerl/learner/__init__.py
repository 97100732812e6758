"""Off-policy learners: a replay buffer, a critic, an actor-critic and a Q-learner."""
