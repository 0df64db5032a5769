"""The expression graph, and everything derived from it that needs neither torch nor a back end."""

# Importing these enters every function in `function.FUNCTIONS`.
from opcost.compiler import activations as activations
from opcost.compiler import trigonometry as trigonometry
