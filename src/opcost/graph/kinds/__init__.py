"""The kinds of region. Each has one `Kind`, which says what it accepts, its layout, packing and jobs."""

from opcost.graph.kinds.attention import SCALED_DOT_PRODUCT
from opcost.graph.kinds.convolution import CONVOLUTION
from opcost.graph.kinds.generated import CONCATENATION, KERNEL
from opcost.graph.kinds.lookup import LOOKUP
from opcost.graph.kinds.product import PRODUCT
from opcost.graph.kinds.recurrence import RECURRENCE
from opcost.graph.kinds.resizing import INTERPOLATION, POOLING
from opcost.graph.kinds.updates import INTEGER_SUM, SCATTER

KINDS = {
    "kernel": KERNEL,
    "product": PRODUCT,
    "convolution": CONVOLUTION,
    "attention": SCALED_DOT_PRODUCT,
    "pooling": POOLING,
    "interpolation": INTERPOLATION,
    "recurrence": RECURRENCE,
    "lookup": LOOKUP,
    "scatter": SCATTER,
    "integer_sum": INTEGER_SUM,
    "concatenation": CONCATENATION,
}
KIND_OF_OPERATOR = {operator: name for name, kind in KINDS.items() for operator in kind.operators}
