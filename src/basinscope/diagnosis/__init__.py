"""`inspect` and `compare`: which measurements to take, within a budget."""
