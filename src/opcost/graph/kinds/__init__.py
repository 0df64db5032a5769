"""The kinds of region. Each has one `Kind`, which says what it accepts, its layout, packing and jobs."""

from torch.fx import Node

from opcost.graph.kinds.attention import SCALED_DOT_PRODUCT
from opcost.graph.kinds.convolution import CONVOLUTION
from opcost.graph.kinds.generated import CONCATENATION, KERNEL
from opcost.graph.kinds.lookup import LOOKUP
from opcost.graph.kinds.product import PRODUCT
from opcost.graph.kinds.recurrence import RECURRENCE
from opcost.graph.kinds.resizing import INTERPOLATION, POOLING
from opcost.graph.kinds.updates import INTEGER_SUM, SCATTER
from opcost.graph.regions import Region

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


def job_inputs(region: Region) -> list[Node]:
    """Return the tensors that a region's jobs read, which become its `inputs` when a pass has changed it."""
    operands = [node for job in KINDS[region.kind].jobs(region) for node in job.operands]
    return [node for node in operands if node not in region.outputs]
