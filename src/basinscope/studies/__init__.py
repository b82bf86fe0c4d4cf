"""Studies: seeded runs, the claims they test, and the verdicts that follow from the numbers."""
