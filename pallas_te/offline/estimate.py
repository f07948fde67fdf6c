"""Estimates how long a compiled program takes on one card. Launches run one after another, each at its roofline."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pallas_te.kernels.matmul.config import TILE_K
from pallas_te.kernels.target import Card
from pallas_te.offline import stand_in, traffic
from pallas_te.offline.inspection import Inspection
from pallas_te.offline.traffic import Buffer, Instruction

# Assumptions: the share of the data sheet's rate that a well-tuned kernel sustains, and a launch's fixed cost.
MATMUL_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.7, 0.5, 0.9
LAUNCH_SECONDS = 3e-6
_CODES = "f8e4m3fn", "f8e5m2", "f4e2m1fn", "s8"


class Estimate(NamedTuple):
    """Seconds, by kind of launch."""

    matmuls: float
    attention: float
    other: float

    @property
    def total(self) -> float:
        return sum(self)


def estimate(compiled: Any, kernels: Sequence[Inspection], card: Card) -> Estimate:
    """`kernels` are the program's own. Any other kernel is taken to be as good as the assumptions allow."""
    computations = traffic.computations(compiled)
    seconds = dict.fromkeys(Estimate._fields, 0.0)
    for launch in traffic.launches(compiled):
        if launch.opcode.startswith(("all-", "reduce-scatter", "collective-")):
            raise ValueError(f"Cannot estimate {launch.name}: the time of a collective depends on the network.")
        own = [found for found in kernels if found.kernel.name == launch.kernel]
        busy = min((found.busy(card) for found in own), default=1.0)
        if launch.kind == stand_in.TARGET:
            kind, compute = "attention", _at_peak(_attention_macs(launch), launch.inputs[0], card) / ATTENTION_SHARE
        elif not launch.is_skipped and (product := _product_of(launch, computations)):
            # Matmuls fall short mostly because power lowers the clock, which lengthens their stalls too.
            kind, compute = "matmuls", _at_peak(product.macs, product.lhs, card) / (MATMUL_SHARE * busy)
            compute += max((_exposed_seconds(found, product, card) for found in own), default=0)
        else:
            kind, compute = "other", 0.0
        memory = launch.bytes / (card.dram_bytes_per_clock * card.hertz * min(BANDWIDTH_SHARE, busy))
        seconds[kind] += LAUNCH_SECONDS + max(compute, memory)
    return Estimate(**seconds)


def _width(operand: Buffer) -> float:
    """The bytes of an element."""
    return operand.bytes / math.prod(operand.shape)


def _at_peak(macs: float, operand: Buffer, card: Card) -> float:
    """Seconds. The rate of the tensor cores halves as their operands' width doubles."""
    return macs * _width(operand) / (card.sms * card.macs_per_sm_clock * card.hertz)


class _Product(NamedTuple):
    lhs: Buffer
    macs: int
    k: int


def _exposed_seconds(kernel: Inspection, product: _Product, card: Card) -> float:
    """The time for which the tensor cores wait for a fused epilogue."""
    k_steps = math.ceil(product.k * _width(product.lhs) / TILE_K)
    tiles = product.macs * _width(product.lhs) / (k_steps * kernel.loop_cost.macs)
    return tiles * kernel.exposed_clocks(card, k_steps) / (card.sms * card.hertz)


def _product_of(launch: Instruction, computations: dict[str, list[Instruction]]) -> _Product | None:
    """The matmul in a launch: a kernel of ours, a call of cuBLAS, or a dot that XLA has fused."""
    called = re.search(r"calls=%([^\s,]+)", launch.attributes)
    for line in [launch, *(computations[called[1]] if called else [])]:
        if line.kind.startswith("mosaic_gpu") and (launch.kernel or "").startswith("te_matmul"):
            if "_ragged_" in (launch.kernel or ""):
                raise ValueError(f"Cannot estimate {launch.kernel}: its work depends on the sizes of the groups.")
            codes = [buffer for buffer in line.inputs if buffer.dtype in _CODES]
            codes = [buffer for buffer in codes if len(buffer.shape) == 3]  # NVFP4's block scales have four dimensions.
            lhs, rhs = codes[0], codes[-1]  # An operand that is given twice is listed once.
            k = lhs.shape[1 if "_lhst_" in (launch.kernel or "") else 2]
            return _Product(lhs, math.prod(lhs.shape) * math.prod(rhs.shape[1:]) // k, k)
        if line.opcode == "dot" or line.kind.startswith("__cublas"):
            contracted = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]*)', line.attributes)
            assert contracted is not None
            lhs = line.inputs[0]
            k = math.prod(lhs.shape[int(dim)] for dim in re.findall(r"\d+", contracted[1]))
            return _Product(lhs, math.prod(line.outputs[0].shape) * k, k)
    return None


def _attention_macs(launch: Instruction) -> float:
    """Two products over the scores that the mask keeps or, in the backward pass, five."""
    config = json.loads(launch.attributes.partition("backend_config=")[2])["cudnn_fmha_backend_config"]
    scores = math.prod(map(int, config["intermediate_tensor_shape"]["dimensions"]))
    kept = scores / 2 if "CAUSAL" in config["mask_type"] else scores
    products = 5 if "bmm1_grad_gemm1_dot_dimension_numbers" in config else 2
    return products * kept * launch.inputs[0].shape[-1]
