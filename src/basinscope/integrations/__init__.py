"""Basinscope inside training loops, and models from the hub."""
