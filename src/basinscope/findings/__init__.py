"""Results to verdicts and plain words."""
