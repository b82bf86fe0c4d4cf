"""Result files: ours, and those of other tools."""
