"""The tuning file: which matmul was fastest for each shape, on each kind of GPU.

Format, version 1, in JSON:

    {"format": "pallas_te tuning", "version": 1, "devices": {"<device kind>": [<entry>, ...]},
     "epilogues": {"<device kind>": [<epilogue>, ...]}}

An entry has the fields of `GemmKey`, and `choice`: `"cublaslt"` or the fields of `MatmulConfig`.
Without `scaling` an entry is for tensor scales, and without `lhs_k_first` or `rhs_k_first` for an operand
whose contracted dimension is last. Only a grouped matmul needs `ragged`, `groups` and `alignment`. An epilogue has the
fields of `GemmKey`, the `epilogue`'s name, and `fused`: whether it was faster than a pass of its own. `epilogues` may
be missing. Readers ignore any other field.
"""

import dataclasses
import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pallas_te.kernels.matmul.config import (
    GROUPED_CONFIGS,
    MatmulConfig,
    MnMajor,
    Problem,
    can_run,
    candidates,
    estimate_clocks,
    pick,
    terms_per_k_step,
)
from pallas_te.kernels.memory import oriented
from pallas_te.kernels.target import CARDS, Chip
from pallas_te.numerics.formats import bytes_of
from pallas_te.numerics.scheme import SCHEMES, ScaleScheme

FORMAT, VERSION = "pallas_te tuning", 1
CUBLASLT: Literal["cublaslt"] = "cublaslt"

type GemmChoice = MatmulConfig | Literal["cublaslt"]


class GemmKey(NamedTuple):
    """One device's matmul. `lhs`, `rhs` and `out` name dtypes, and `scaling` a `ScaleScheme`.

    A grouped matmul has a `ragged` dimension, whose size is that of the padded layout of its `groups`.
    The names of these fields are the file's keys.
    """

    batch: int
    m: int
    n: int
    k: int
    lhs: str
    rhs: str
    out: str
    accumulation: str
    bias: bool
    scaling: str = "tensor"
    lhs_k_first: bool = False
    rhs_k_first: bool = False
    ragged: str = ""
    groups: int = 0
    alignment: int = 0

    @classmethod
    def of(
        cls, lhs: Any, rhs: Any, bias: bool, dtype: Any, accumulation: str, scheme: ScaleScheme, mn_major: MnMajor
    ) -> "GemmKey":
        """For the arguments of `matmul`."""
        lhs_mn_major, rhs_mn_major = mn_major
        (batch, lhs_rows, lhs_columns), (_, rhs_rows, rhs_columns) = lhs.shape, rhs.shape
        (m, k), (n, _) = oriented(lhs_rows, lhs_columns, lhs_mn_major), oriented(rhs_rows, rhs_columns, rhs_mn_major)
        dtypes = lhs.dtype.name, rhs.dtype.name, np.dtype(dtype).name
        return cls(batch, m, n, k, *dtypes, accumulation, bias, scheme.name, *mn_major)

    @property
    def problem(self) -> Problem:
        return Problem(self.batch, self.m, self.n, self.k)

    @property
    def in_bytes(self) -> Problem:
        """`problem`, as a kernel and its configurations count it."""
        return self.problem._replace(k=bytes_of(self.k, self.lhs))

    @property
    def scheme(self) -> ScaleScheme:
        return SCHEMES[self.scaling]

    @property
    def mn_major(self) -> MnMajor:
        return self.lhs_k_first, self.rhs_k_first

    @property
    def suits_cublaslt(self) -> bool:
        """XLA gives cuBLASLt no groups, no block scales and no E5M2 by E5M2. It would widen the operands."""
        return not (self.ragged or self.scheme.has_blocks or self.lhs == self.rhs == "float8_e5m2")

    def allows(self, config: MatmulConfig, chip: Chip) -> bool:
        """Whether `chip`'s kernel can run it so. A cluster's rows have to lie in one group, as do a k-step's."""
        if self.ragged and (config not in GROUPED_CONFIGS):
            return False
        rows = config.tile_m * config.cluster if self.ragged == "m" else terms_per_k_step(self.lhs)
        return (not self.ragged or rows <= self.alignment) and can_run(config, self.in_bytes, chip)

    def candidates(self, sms: int, chip: Chip) -> list[MatmulConfig]:
        """Every configuration that `default` or the tuner may choose."""
        return [config for config in candidates(self.in_bytes, sms, chip) if self.allows(config, chip)]

    def default(self, sms: int, chip: Chip) -> MatmulConfig:
        """The configuration with the lowest estimated time, for groups of equal sizes."""
        if not self.ragged:
            return pick(self.in_bytes, sms, chip)
        terms = self.k // self.groups if self.ragged == "k" else self.k
        problem = self.problem._replace(k=bytes_of(terms, self.lhs))
        return min(self.candidates(sms, chip), key=lambda config: estimate_clocks(config, problem, sms, chip))


class EpilogueKey(NamedTuple):
    """A matmul, and the name of a `FusedEpilogue` that could take the place of the pass after it."""

    gemm: GemmKey
    epilogue: str


# A `GemmChoice` for each `GemmKey`, and whether to fuse for each `EpilogueKey`.
type Table = dict[GemmKey | EpilogueKey, Any]


def default_path() -> Path:
    """`pallas_te/tuning.json` in the user's cache folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pallas_te" / "tuning.json"


def _gemm_key(fields: Mapping[str, Any]) -> GemmKey:
    fields = {**GemmKey._field_defaults, **fields}
    key = GemmKey(*(fields[name] for name in GemmKey._fields))
    if any(type(value) is not kind for value, kind in zip(key, GemmKey.__annotations__.values(), strict=True)):
        raise ValueError(f"an entry has a field of the wrong type: {dict(fields)}")
    if key.scaling not in SCHEMES:
        raise ValueError(f"an entry has the unknown scaling {key.scaling!r}")
    return key


def _epilogue_entry(fields: Mapping[str, Any]) -> tuple[EpilogueKey, bool]:
    if type(fields["epilogue"]) is not str or type(fields["fused"]) is not bool:
        raise ValueError(f"an entry has a field of the wrong type: {dict(fields)}")
    return EpilogueKey(_gemm_key(fields), fields["epilogue"]), fields["fused"]


def _entry(fields: Mapping[str, Any]) -> tuple[GemmKey, GemmChoice]:
    key = _gemm_key(fields)
    if fields["choice"] == CUBLASLT:
        if not key.suits_cublaslt:
            raise ValueError(f"cuBLASLt cannot run {key}")
        return key, CUBLASLT
    config = MatmulConfig(**fields["choice"])
    # The file does not name the chip, so `matmul.choose` checks again for the chip that runs.
    chips: list[Chip] = ["blackwell"] if key.scheme.is_packed or any(key.mn_major) else list(CARDS)
    are_integers = all(type(value) is int for value in dataclasses.astuple(config))
    if not (are_integers and any(key.allows(config, chip) for chip in chips)):
        raise ValueError(f"the kernel cannot run {config} on {key.problem}")
    return key, config


def read(path: Path) -> dict[str, Table]:
    """Every device's table. Raises `OSError`, or `ValueError` with what is wrong with the contents."""
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not a pallas_te tuning file")
        if document["version"] != VERSION:
            raise ValueError(f"it has format version {document['version']!r}, and this release reads {VERSION}")
        tables: dict[str, Table] = {name: dict(map(_entry, entries)) for name, entries in document["devices"].items()}
        for name, entries in document.get("epilogues", {}).items():
            tables.setdefault(name, {}).update(map(_epilogue_entry, entries))
        return tables
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None


def load(path: Path, device: str) -> Table:
    """This device's table. A file that cannot give a table gets a warning, and an empty table."""
    try:
        tables = read(path)
    except (OSError, ValueError) as error:
        problem = str(error)
    else:
        if device in tables:
            return tables[device]
        problem = f"it was tuned on {sorted(tables)}, not on this {device}"
    warnings.warn(
        f"Ignoring {path}: {problem}. Matmuls take their defaults until `pallas-te tune` is run.", stacklevel=2
    )
    return {}


def store(path: Path, device: str, winners: Table) -> Path | None:
    """Adds `winners` to the file. Readers see the old file or the new one, never a part.

    Returns:
      Where the old file's contents were kept, if they could not be read and so not be merged.
    """
    tables: dict[str, Table] = {}
    backup = None
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        tables = read(path)
    except FileNotFoundError:
        pass
    except ValueError:
        backup = _write_beside(path, path.read_bytes(), ".unreadable")
    tables[device] = tables.get(device, {}) | winners
    devices = {name: _gemm_entries(table) for name, table in tables.items()}
    epilogues = {name: _epilogue_entries(table) for name, table in tables.items()}
    text = json.dumps({"format": FORMAT, "version": VERSION, "devices": devices, "epilogues": epilogues}, indent=1)
    _write_beside(path, text.encode(), ".new").replace(path)
    return backup


def _gemm_entries(table: Table) -> list[dict[str, Any]]:
    choices = sorted((key, choice) for key, choice in table.items() if isinstance(key, GemmKey))
    return [
        key._asdict() | {"choice": choice if isinstance(choice, str) else dataclasses.asdict(choice)}
        for key, choice in choices
    ]


def _epilogue_entries(table: Table) -> list[dict[str, Any]]:
    choices = sorted((key, is_fused) for key, is_fused in table.items() if isinstance(key, EpilogueKey))
    return [key.gemm._asdict() | {"epilogue": key.epilogue, "fused": is_fused} for key, is_fused in choices]


def _write_beside(path: Path, contents: bytes, suffix: str) -> Path:
    descriptor, name = tempfile.mkstemp(suffix, f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(name, 0o644)  # mkstemp's files are private, and a cluster's jobs may run as another user.
    except BaseException:
        os.unlink(name)
        raise
    return Path(name)
