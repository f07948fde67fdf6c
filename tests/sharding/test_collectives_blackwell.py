"""The collectives of a sharded MLP, read from programs compiled for 8 B200s."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import collectives

pytestmark = pytest.mark.offline

ROOT = Path(__file__).parents[2]


def matrices_sent(way, recipe, layout="fsdp, sequence"):
    """In a new process, since over Auto axes the compiler calls back into the one that traced."""
    script = (
        "import pallas_te as te; from pallas_te.offline import isolation; isolation.claim('blackwell');"
        "from tests.support.collectives import matrices_sent_on_blackwell;"
        f"print(matrices_sent_on_blackwell({way!r}, te.{recipe}(), {layout!r}))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return ast.literal_eval(done.stdout)


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive
def test_with_one_orientation_every_mesh_gathers_a_gradient_once(way):
    assert matrices_sent(way, "CurrentScaling") == collectives.MLP_COLLECTIVES["fsdp, sequence"]


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive
def test_mxfp8_gathers_codes_and_their_scales(way):
    matrices, expected = matrices_sent(way, "MXFP8"), collectives.MLP_COLLECTIVES["fsdp, sequence"]
    # The two casts of y's gradient differ.
    assert matrices[collectives.GATHER] == expected[collectives.GATHER] + collectives.X / 8
    assert matrices.pop(("all-gather", 4)) == pytest.approx(matrices[collectives.GATHER] / 32, abs=64)
    assert matrices.keys() == expected.keys()


@pytest.mark.parametrize("way", ["explicit", "auto", "manual"])
@pytest.mark.exhaustive
def test_under_fsdp_nvfp4_gathers_half_a_byte_an_element(way):
    matrices, in_fp8 = matrices_sent(way, "NVFP4", "fsdp"), collectives.MLP_COLLECTIVES["fsdp"]
    scales = matrices.pop(("all-gather", 4))
    assert matrices == {collectives.GATHER: in_fp8[collectives.GATHER] / 2, collectives.SCATTER: 2 * collectives.WS}
    assert scales == pytest.approx(in_fp8[collectives.GATHER] / 16, abs=64)
