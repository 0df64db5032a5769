"""The CPU's generated matrix products, convolutions, pooling, attention and embedding lookups.

Each operation has a planner, such as `matmul_job`, and one or more emitters, such as `emit_gemm`. An emitter
builds a kernel's LLVM IR, once for all sizes. A planner chooses the block sizes for one call, and writes
them, with the strides, to a table of 64-bit words that the kernel reads. The tables make up a `Job`.

These files use a few words in a fixed sense. A product multiplies activations (M x K) by weights (K x N). A
*term* is an index along K, and a *segment* is a run of terms whose activations are adjacent in memory: a
matrix has one segment, and a convolution one for each *tap*, or position in its filter. A *panel* is as many
columns of the weights as the micro-kernel's register tile is wide. The *sums* are the float32 products,
before the elementwise *epilogue* turns them into outputs. In an emitter, `f` is the function being built.
"""

from opcost.backends.cpu.products.attention import attention_job
from opcost.backends.cpu.products.convolution import convolution_job, pack_convolution_weight
from opcost.backends.cpu.products.lookup import lookup_job
from opcost.backends.cpu.products.machine import prefers_torch
from opcost.backends.cpu.products.matmul import matmul_job, pack_matmul_weight
from opcost.backends.cpu.products.operands import (
    AttentionShape,
    BoundEpilogue,
    ConvolutionShape,
    Epilogue,
    StridedOperand,
    WeightGroup,
)
from opcost.backends.cpu.products.pool import pool_job

__all__ = [
    "AttentionShape",
    "BoundEpilogue",
    "ConvolutionShape",
    "Epilogue",
    "StridedOperand",
    "WeightGroup",
    "attention_job",
    "convolution_job",
    "lookup_job",
    "matmul_job",
    "pack_convolution_weight",
    "pack_matmul_weight",
    "pool_job",
    "prefers_torch",
]
