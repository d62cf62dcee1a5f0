"""Load, prepare and run a model. This is the only package that imports ``transformers``."""
