"""Matrix products, convolutions, pooling, attention and lookups for the CPU, each planned as a `Job`."""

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
