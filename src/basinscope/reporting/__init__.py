"""Results to figures and HTML. Nothing here sees a model."""
