"""One file for each kind of problem. Its `CHECK` is found here, and need not be listed anywhere."""
