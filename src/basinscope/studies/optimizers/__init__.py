"""Which minima do optimizers reach? After Im, Tao and Branson (arXiv:1612.04010)."""
