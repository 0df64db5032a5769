"""The names that the rest of opcost uses, which the package loads on first use."""

from opcost.backends.cpu.products.attention import attention_job
from opcost.backends.cpu.products.convolution import (
    convolution_job,
    pack_convolution_weight,
    takes_gate,
    takes_means,
)
from opcost.backends.cpu.products.formats import FORMATS, PAIRS
from opcost.backends.cpu.products.integer_convolution import integer_convolution_job, pack_integer_filter
from opcost.backends.cpu.products.integer_weights import has_integer_products
from opcost.backends.cpu.products.interpolation import interpolation_job
from opcost.backends.cpu.products.lookup import lookup_job
from opcost.backends.cpu.products.machine import prefers_torch, suits_matrix_unit
from opcost.backends.cpu.products.matmul import can_pair, matmul_job, pack_matmul_weight
from opcost.backends.cpu.products.operands import (
    AttentionShape,
    BoundEpilogue,
    ConvolutionShape,
    Epilogue,
    Scaling,
    StridedOperand,
    WeightGroup,
)
from opcost.backends.cpu.products.pool import pool_job
from opcost.backends.cpu.products.recurrent import (
    GRU_GATES,
    LSTM_GATES,
    RecurrentShape,
    pack_recurrent_weight,
    recurrent_job,
)
from opcost.backends.cpu.products.transposed import pack_transposed_weight, transposed_convolution_job
from opcost.backends.cpu.products.updates import integer_sum_job, scatter_job
from opcost.backends.cpu.products.volume import DepthWindow, pack_volume_weight, volume_convolution_job

__all__ = [
    "FORMATS",
    "GRU_GATES",
    "LSTM_GATES",
    "PAIRS",
    "AttentionShape",
    "BoundEpilogue",
    "ConvolutionShape",
    "DepthWindow",
    "Epilogue",
    "RecurrentShape",
    "Scaling",
    "StridedOperand",
    "WeightGroup",
    "attention_job",
    "can_pair",
    "convolution_job",
    "has_integer_products",
    "integer_convolution_job",
    "integer_sum_job",
    "interpolation_job",
    "lookup_job",
    "matmul_job",
    "pack_convolution_weight",
    "pack_integer_filter",
    "pack_matmul_weight",
    "pack_recurrent_weight",
    "pack_transposed_weight",
    "pack_volume_weight",
    "pool_job",
    "prefers_torch",
    "recurrent_job",
    "scatter_job",
    "suits_matrix_unit",
    "takes_gate",
    "takes_means",
    "transposed_convolution_job",
    "volume_convolution_job",
]
