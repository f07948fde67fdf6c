"""What `check` runs by default: each preset's own kernels, and every other family of kernel once."""

from collections.abc import Sequence

from pallas_te.harness.cases import epilogues, grouped, matmuls
from pallas_te.harness.cases.case import Case
from pallas_te.harness.recipes import RECIPES, lacks
from pallas_te.kernels.target import Chip

# The catalogue's variants for each preset, in the order in which they run. A `{way}` is Blackwell's one orientation.
_KINDS = {
    "current": (
        "amax",
        "rms_norm amax",
        "rms_norm {way}cast",
        "swiglu amax",
        "swiglu {way}cast",
        "swiglu backward amax",
        "swiglu backward {way}cast, no sums",
        "rms_norm backward",
        "rms_norm backward add",
        "rotary backward amax",
        "rotary backward {way}cast",
        "cast plain",  # Inference writes one orientation on either chip.
        "rms_norm one-way cast",
        "swiglu one-way cast",
        "rms_norm forward",
        "layer_norm amax",
        "layer_norm {way}cast",
        "layer_norm backward",
        "gelu cast",
        "gelu backward cast",
    ),
    "delayed": (
        "amax, known",
        "amax, not known",
        "delayed cast, column sums",
        "rms_norm statistics",
        "rms_norm {way}delayed cast",
        "swiglu {way}delayed cast",
        "swiglu backward {way}delayed cast, no sums",
    ),
    "mxfp8": ("mx cast", "rms_norm mx cast", "swiglu mx cast", "swiglu backward mx cast, no sums"),
    "block": (
        "block cast",
        "square cast",
        "rms_norm block cast",
        "swiglu block cast",
        "swiglu backward block cast, no sums",
    ),
    "rowwise": ("row amax", "row cast", "rms_norm row cast", "swiglu backward row amax", "swiglu backward row cast"),
    "nvfp4": (
        "nvfp4 amax",
        "nvfp4 square cast",
        "rms_norm nvfp4 cast",
        "swiglu nvfp4 cast",
        "swiglu backward nvfp4 cast",
    ),
    "int8": ("swiglu int8 one-way row cast", "int8 stochastic row cast"),
}
_PLAIN_CAST: dict[Chip, str] = {"hopper": "cast both, column sums", "blackwell": "gradient one-way cast"}
# The presets whose grouped kernels are checked: the default, and the one with the chip's own block scales.
_OF_EXPERTS: dict[Chip, tuple[str, ...]] = {"hopper": ("current", "block"), "blackwell": ("current", "mxfp8")}
_OTHER_FAMILIES = "transpose", "layer_norm in passes backward"


def cases(on_gpu: bool, chip: Chip, int8: bool, every: Sequence[Case]) -> list[Case]:
    """Chooses from `every` case, and adds the presets' matmuls. The default recipe comes first."""
    largest = {case.kind: case for case in every}  # Each kind's shapes are listed from small to large.
    way = "one-way " if chip == "blackwell" else ""
    chosen = []
    for name, kinds in _KINDS.items():
        if lacks(RECIPES[name], chip, int8):
            continue
        chosen += matmuls.of_recipe(RECIPES[name], on_gpu, chip)
        chosen += epilogues.of_recipe(name, on_gpu, chip)
        if name == "current":
            chosen.append(largest[_PLAIN_CAST[chip]])
        chosen += (largest[kind.format(way=way)] for kind in kinds)
        if name == "current":
            chosen += (case for case in every if case.kind.startswith("attention"))
    for name in _OF_EXPERTS[chip]:
        chosen += grouped.essential(RECIPES[name], name, on_gpu, chip)
    chosen += (largest[kind] for kind in _OTHER_FAMILIES)
    chosen.append(next(case for case in every if " split 2 " in case.name))
    chosen += (case for case in every if " cublaslt " in case.name)
    return list({case.name: case for case in chosen}.values())
