"""FP8 and FP4 training for JAX, on Pallas GPU kernels. The Flax layers are in `pallas_te.layers`."""

from pallas_te import emulated, sharding
from pallas_te.conversion.function import convert_function
from pallas_te.conversion.rules import keep_wide
from pallas_te.diagnostics.collect import numerics_report
from pallas_te.numerics.formats import E2M1, E4M3, E5M2, Int, MiniFloat
from pallas_te.numerics.frozen import FrozenWeight
from pallas_te.numerics.presets import MXFP8, NVFP4, BlockScaling, CurrentScaling, DelayedScaling, Int8, RowwiseScaling
from pallas_te.numerics.recipe import Matmul, Quantizer, Recipe
from pallas_te.numerics.tensor import QuantizedTensor
from pallas_te.ops.checkpoint import dots_saveable, dots_with_no_batch_dims_saveable, offload_dot_with_no_batch_dims
from pallas_te.ops.context import INHERIT, autocast, backend
from pallas_te.ops.dense import dense, norm_dense, norm_mlp
from pallas_te.ops.dot import dot_general, make_dot_general
from pallas_te.ops.einsum import einsum
from pallas_te.ops.emulation.fake_quantize import fake_quantize
from pallas_te.ops.grouped.ragged_dot import ragged_dot
from pallas_te.ops.loss.head import linear_cross_entropy
from pallas_te.ops.norms import layer_norm, rms_norm
from pallas_te.ops.optimizer import amax_histories, scaling_state_mask, with_scaling_state
from pallas_te.ops.parallel import column_parallel_dense, parallel_mlp, row_parallel_dense
from pallas_te.ops.quantize import quantize
from pallas_te.ops.weights.delayed import init_scaling_state, with_history
from pallas_te.ops.weights.precast import cast_weights, with_cast_weights
from pallas_te.serving.folders import load_frozen, save_frozen
from pallas_te.serving.freezing import freeze
from pallas_te.serving.hub.read import read_safetensors
from pallas_te.serving.hub.write import write_safetensors
from pallas_te.serving.joining import join_frozen
from pallas_te.serving.placement import frozen_specs

__version__ = "0.1.0"

__all__ = [
    "E2M1",
    "E4M3",
    "E5M2",
    "INHERIT",
    "MXFP8",
    "NVFP4",
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "FrozenWeight",
    "Int",
    "Int8",
    "Matmul",
    "MiniFloat",
    "QuantizedTensor",
    "Quantizer",
    "Recipe",
    "RowwiseScaling",
    "amax_histories",
    "autocast",
    "backend",
    "cast_weights",
    "column_parallel_dense",
    "convert_function",
    "dense",
    "dot_general",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "einsum",
    "emulated",
    "fake_quantize",
    "freeze",
    "frozen_specs",
    "init_scaling_state",
    "join_frozen",
    "keep_wide",
    "layer_norm",
    "linear_cross_entropy",
    "load_frozen",
    "make_dot_general",
    "norm_dense",
    "norm_mlp",
    "numerics_report",
    "offload_dot_with_no_batch_dims",
    "parallel_mlp",
    "quantize",
    "ragged_dot",
    "read_safetensors",
    "rms_norm",
    "row_parallel_dense",
    "save_frozen",
    "scaling_state_mask",
    "sharding",
    "with_cast_weights",
    "with_history",
    "with_scaling_state",
    "write_safetensors",
]
