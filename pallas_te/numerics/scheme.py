"""`ScaleScheme`: everything that follows from a quantizer's granularity. No other file compares granularities."""

import dataclasses
from typing import Final, Literal

import jax.numpy as jnp
import numpy as np

from pallas_te.numerics import microscaling, nvfp4
from pallas_te.numerics.formats import E2M1, E4M3, Float8, Format

# What users write. Inside the package, a `ScaleScheme` takes its place.
type Granularity = Literal["tensor", "row"] | tuple[int, int]

# The interval at which a GEMM takes new scales along its contraction. Shorter blocks are laid out, and split over
# devices, in groups of this length.
BLOCK_SIZE: Final = 128


@dataclasses.dataclass(frozen=True, repr=False)
class ScaleScheme:
    """Which elements share a scale, and how the scales are stored.

    Attributes:
      name: What tuning files and kernels' names call a GEMM whose right operand has such scales.
      granularity: What `Quantizer` and frozen folders call it.
      is_global: Whether the whole tensor has one scale, from an amax that all devices share.
      block_length: How many neighbours along the contraction share a scale, if not all of them.
      block_rows: How many neighbours across the contraction do.
      scale_dtype: The dtype of the inverse scales that users see.
      is_packed: Whether the tensor cores apply the scales, which are then kept as the words of `microscaling`.
      is_two_level: Whether the block scales are relative to one for the whole tensor, whose amax all devices share.
    """

    name: str
    granularity: Granularity
    _: dataclasses.KW_ONLY
    is_global: bool = False
    block_length: int = 0
    block_rows: int = 1
    scale_dtype: np.dtype = np.dtype(jnp.float32)  # noqa: RUF009
    is_packed: bool = False
    is_two_level: bool = False

    @staticmethod
    def of(granularity: object) -> "ScaleScheme":
        """The scheme of a `Quantizer`'s granularity."""
        for scheme in SCHEMES.values():
            if isinstance(granularity, str | tuple) and granularity == scheme.granularity:
                return scheme
        *others, last = (repr(scheme.granularity) for scheme in SCHEMES.values())
        raise ValueError(
            f"Quantizer's granularity must be {', '.join(others)} or {last}, got {granularity!r}. "
            "The matmul applies scales every 128, 32 or 16 terms, and no others."
        )

    @property
    def has_blocks(self) -> bool:
        """Whether the scale changes along the contraction."""
        return self.block_length > 0

    @property
    def is_per_row(self) -> bool:
        """Whether a scale covers all that one sum reads. Its amax then takes a pass of its own, and may span shards."""
        return not self.is_global and not self.has_blocks

    @property
    def is_2d(self) -> bool:
        """Whether blocks are square, so that the same codes serve a sum in either direction."""
        return self.block_rows > 1

    @property
    def needs_promotion(self) -> bool:
        """Whether a GEMM applies the scales as it moves each slice of its sum to float32 registers."""
        return self.has_blocks and not self.is_packed

    @property
    def needs_power_of_two(self) -> bool:
        """Whether a scale is stored as a bare exponent."""
        return self.scale_dtype == microscaling.E8M0

    @property
    def as_1d(self) -> "ScaleScheme":
        """The scheme that reads these scales one row at a time, as is needed where shards cut through squares."""
        if not self.is_2d:
            return self
        return NV_BLOCK if self.is_two_level else BLOCK

    @property
    def span(self) -> int:
        """The contracted elements that one entry of a kernel's block scales covers: a float32 or a word."""
        return microscaling.PER_WORD * self.block_length if self.is_packed else BLOCK_SIZE

    @property
    def alignment(self) -> int:
        """A device casts its shard by itself if that is made of runs of this length."""
        return self.block_length if self.is_two_level else BLOCK_SIZE

    @property
    def description(self) -> str:
        """For people."""
        return f"{self.block_rows} x {self.block_length} blocks" if self.has_blocks else f"per {self.name}"

    def check_format(self, format: Format) -> None:
        """Raises `ValueError` unless codes of `format` can have such scales."""
        is_known = format == E2M1 if self.is_two_level else isinstance(format, Float8)
        if self.is_packed and not is_known:
            known = "E2M1" if self.is_two_level else "E4M3 or E5M2"
            raise ValueError(f"Tensor cores scale blocks of {self.granularity} only in {known}, got format {format}.")

    def check_partner(self, other: "ScaleScheme") -> None:
        """Raises `ValueError` unless one GEMM can apply both schemes' scales."""
        if self.has_blocks != other.has_blocks:
            advice = "blocks"
        elif self.block_length != other.block_length:
            advice = str(self.granularity if self.is_packed else other.granularity)
        else:
            return
        raise ValueError(
            f"A Matmul cannot mix granularities {self.granularity!r} and {other.granularity!r}. "
            f"Give both operands {advice}, or neither."
        )

    def of_gemm(self, rhs: "ScaleScheme") -> "ScaleScheme":
        """The scheme in which a GEMM takes both operands' scales, if this is the left operand's."""
        if rhs.is_packed:  # The tensor cores read a scale for each row, even of a square.
            return rhs.as_1d
        return self if rhs.is_global else rhs

    def __repr__(self) -> str:
        return self.name


TENSOR: Final = ScaleScheme("tensor", "tensor", is_global=True)
ROW: Final = ScaleScheme("row", "row")
BLOCK: Final = ScaleScheme("block", (1, BLOCK_SIZE), block_length=BLOCK_SIZE)
SQUARE: Final = ScaleScheme("square", (BLOCK_SIZE, BLOCK_SIZE), block_length=BLOCK_SIZE, block_rows=BLOCK_SIZE)
MX: Final = ScaleScheme(
    "mx", (1, microscaling.WIDTH), block_length=microscaling.WIDTH, scale_dtype=microscaling.E8M0, is_packed=True
)
NV_BLOCK: Final = ScaleScheme(
    "nvfp4", (1, nvfp4.WIDTH), block_length=nvfp4.WIDTH, scale_dtype=E4M3.dtype, is_packed=True, is_two_level=True
)
NV_SQUARE: Final = dataclasses.replace(
    NV_BLOCK, name="nvfp4_square", granularity=(nvfp4.WIDTH, nvfp4.WIDTH), block_rows=nvfp4.WIDTH
)
SCHEMES: Final = {scheme.name: scheme for scheme in (TENSOR, ROW, BLOCK, SQUARE, MX, NV_BLOCK, NV_SQUARE)}
