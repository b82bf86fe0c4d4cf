"""Whether two networks share a basin: distance, alignment, repair, merging and curves."""
