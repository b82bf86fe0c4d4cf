"""The seeded training loop, and ways to start it."""
