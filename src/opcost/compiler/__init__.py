"""This package holds a kernel's expression graph, and the passes on it that need no torch or back end."""

# Importing these modules registers their functions in `function.FUNCTIONS`.
from opcost.compiler import activations as activations
from opcost.compiler import inverse_trigonometry as inverse_trigonometry
from opcost.compiler import special as special
from opcost.compiler import trigonometry as trigonometry
