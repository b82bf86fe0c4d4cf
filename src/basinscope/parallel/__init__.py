"""Where independent tasks run, and how the processes of one launch cooperate."""
