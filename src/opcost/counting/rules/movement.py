"""Cost rules for operators that do no arithmetic. Declaring them keeps "free" apart from "unknown"."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import BUILTIN, CostRule, formula
from opcost.counting.rules.common import per_element, reduction_steps, with_bytes, work
from opcost.runtime.tensors import distinct_bytes, size

NOTHING = Cost(bytes=0)
VIEW = CostRule(lambda: NOTHING, "free: a view moves no data")  # For whatever torch's schema calls a view.
BUILTIN["aten._unsafe_view"] = VIEW


@formula(
    "unsafe_split unsafe_split_with_sizes lift set resize resize_as _resize_output "
    "_lazy_clone shallow_copy_data _coalesced sparse_resize sparse_resize_and_clear resize_as_sparse "
    "record_stream _mkldnn_reshape empty empty_like empty_strided empty_permuted empty_quantized new_empty "
    "new_empty_strided _empty_affine_quantized _empty_per_channel_affine_quantized _efficientzerotensor "
    "from_file _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors "
    "_sparse_compressed_tensor_with_dims sparse_coo_tensor sparse_compressed_tensor "
    "inductor.resize_storage_bytes_",
    "free: it only makes or changes a tensor's description",
)
@formula(
    "_local_scalar_dense is_same_size is_set_to is_pinned is_coalesced _has_same_storage_numel _nnz _dimI "
    "_dimV dense_dim sparse_dim sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous "
    "is_contiguous size stride numel dim storage_offset is_strides_like_format "
    "is_non_overlapping_and_dense qscheme q_scale q_zero_point q_per_channel_axis q_per_channel_scales "
    "q_per_channel_zero_points _fused_sdp_choice _use_cudnn_ctc_loss _use_miopen_ctc_loss "
    "_cslt_sparse_mm_search _cudnn_init_dropout_state _nested_tensor_size _nested_tensor_strides "
    "_nested_tensor_storage_offsets _nested_get_offsets _nested_get_lengths _nested_get_ragged_idx "
    "_nested_get_min_seqlen _nested_get_max_seqlen _nested_get_jagged_dummy "
    "_nested_compute_contiguous_strides_offsets _nested_tensor_from_mask_left_aligned _assert_async "
    "_assert_scalar _assert_tensor_metadata _functional_assert_async _functional_assert_scalar "
    "sym_constrain_range sym_constrain_range_for_size _functional_sym_constrain_range "
    "_functional_sym_constrain_range_for_size _linalg_check_errors _validate_compressed_sparse_indices "
    "_make_dep_token _print",
    "free: it only asks about a tensor, or checks one",
)
def bookkeeping() -> Cost:
    return NOTHING


@formula(
    "zeros ones full eye scalar_tensor zeros_like ones_like full_like new_zeros new_ones new_full fill "
    "zero _new_zeros_with_same_feature_meta arange range linspace tril_indices triu_indices fft_fftfreq "
    "fft_rfftfreq",
    "free: it writes constants or indices",
)
def constants(*, out: Tensor) -> Cost:
    return with_bytes(work(), writes=out)


@formula(
    "clone _to_copy _copy_from _copy_from_and_resize _pin_memory lift_fresh_copy neg copysign "
    "conj_physical _conj_physical _conj_copy _neg_view_copy complex where masked_fill tril triu cat stack "
    "_stack _chunk_cat repeat flip roll rot90 block_diag diag_embed constant_pad_nd reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle "
    "pixel_unshuffle channel_shuffle native_channel_shuffle im2col max_unpool2d max_unpool3d slice_scatter "
    "select_scatter diagonal_scatter as_strided_scatter slice_backward select_backward diagonal_backward "
    "masked_scatter masked_scatter_backward lu_unpack _pack_padded_sequence alias_copy detach_copy "
    "view_copy _reshape_copy _reshape_alias_copy expand_copy permute_copy t_copy transpose_copy "
    "squeeze_copy unsqueeze_copy split_copy split_with_sizes_copy unbind_copy unfold_copy "
    "view_as_real_copy view_as_complex_copy _fw_primal_copy _make_dual_copy _to_dense _to_sparse "
    "_to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _spdiags sparse_mask "
    "_sparse_mask_projection _sparse_broadcast_to_copy copy_sparse_to_sparse _to_sparse_semi_structured "
    "_cslt_compress _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo _sparse_sum_backward "
    "values_copy _values_copy indices_copy _indices_copy crow_indices_copy col_indices_copy "
    "ccol_indices_copy row_indices_copy to_mkldnn _mkldnn_transpose mkldnn_reorder_conv2d_weight "
    "mkldnn_reorder_conv3d_weight _cudnn_rnn_flatten_weight to_padded_tensor _nested_from_padded "
    "_nested_from_padded_tensor _nested_from_padded_and_nested_example _nested_tensor_from_mask "
    "_nested_tensor_from_tensor_list _nested_select_backward _nested_sum_backward _nested_get_values_copy "
    "_nested_view_from_buffer_copy _nested_view_from_jagged_copy _jagged_to_padded_dense_forward "
    "_padded_dense_to_jagged_forward",
    "free: it copies, casts, selects or changes signs",
)
def copies() -> Cost:
    return work()


@formula("slice_copy select_copy narrow_copy diagonal_copy as_strided_copy", "free: it copies a part")
def copy_of_part(*, out: Tensor) -> Cost:
    return Cost(bytes=2 * distinct_bytes(out))


@formula("one_hot", "free: it writes zeros and ones")
def one_hot() -> Cost:
    return work()


@formula("copy", "free: it reads the source and writes the destination")
def copy(destination: Tensor, source: Any) -> Cost:
    return with_bytes(work(), reads=source, writes=destination)


@formula(
    "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    "one addition for each padded element",
)
def pad_backward(grad: Tensor, *, out: Tensor) -> Cost:
    return with_bytes(work(reduction_steps(size(grad), size(out))), reads=grad, writes=out)


@formula("col2im unfold_backward", "one addition for each value placed, as windows may overlap")
def overlap_add(columns: Tensor) -> Cost:
    return work(size(columns))


@formula("_coalesce", "one addition for each repeated index")
def coalesce(x: Tensor, *, out: Tensor) -> Cost:
    return work(reduction_steps(size(x), size(out)))


@formula("logspace", "one pow for each element")
def logspace(*, out: Tensor) -> Cost:
    return work(pow=size(out))


for _window, _words, _cost in (
    ("bartlett", "1 - |c n - 1|", work(3)),
    ("hann", "a - b cos(c n)", work(3, cos=1)),
    ("hamming", "a - b cos(c n)", work(3, cos=1)),
    ("blackman", "a - b cos(c n) + d cos(2 c n)", work(6, cos=2)),
    ("kaiser", "I0(beta sqrt(1 - (c n - 1)^2)) / I0(beta)", work(6, sqrt=1, bessel=1)),
):
    per_element(f"{_window}_window", _words, _cost)
