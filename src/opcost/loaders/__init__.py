"""Building a model and its inputs from a name. Importing this package loads no torch."""
