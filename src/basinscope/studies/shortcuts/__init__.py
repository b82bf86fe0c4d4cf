"""The study of Li et al., "Demystifying ResNet" (arXiv 1611.01186): one file an experiment."""
