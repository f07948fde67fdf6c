"""Whole programs compiled for B200s: what they launch, move and send."""

import ast
import dataclasses
import functools
import math
import subprocess
import sys

import jax
import pytest
from jax.sharding import AxisType

import pallas_te as te
from examples import common, train_lm
from pallas_te.offline import compiler, traffic
from tests.examples.test_train_lm import EVERY_AXIS, ROOT, TINY, corpus_for
from tests.layers.test_traffic import BLOCK, HIDDEN, INTERMEDIATE, TOKENS, X
from tests.sharding import test_collectives as sent
from tests.support.helpers import with_gradients
from tests.support.kernels.compiled import compile_soundly
from tests.support.layouts import MLP, mlp

pytestmark = pytest.mark.offline


def mlp_block(recipe):
    block = BLOCK.clone(recipe=recipe)
    variables = jax.eval_shape(block.init, jax.random.key(0), X)
    return compiler.compile_for_gpu(with_gradients(block.apply), X, variables, X, chip="blackwell")


def test_with_current_scaling_the_mlp_casts_each_tensor_to_one_orientation_and_moves_at_most_6300_mib():
    compiled = mlp_block(te.CurrentScaling())
    launches = traffic.launches(compiled)
    codes = [buffer.bytes for launch in launches for buffer in launch.outputs if "f8" in buffer.dtype]
    assert sum(codes) == 2 * TOKENS * HIDDEN + 3 * INTERMEDIATE * (HIDDEN + TOKENS)
    assert traffic.mib_moved(compiled) <= 6300
    assert all(launch.kernel for launch in launches if launch.bytes > 16 * traffic.MIB)


def test_with_mxfp8_no_scale_passes_through_xla_and_the_mlp_moves_at_most_5400_mib():
    compiled = mlp_block(te.MXFP8())
    assert 5184 <= traffic.mib_moved(compiled) <= 5400  # The lower bound is the count by hand, without scales.
    xla = [buffer for launch in traffic.launches(compiled) if not launch.kernel for buffer in launch.outputs]
    assert all(math.prod(buffer.shape) <= TOKENS for buffer in xla)


@pytest.mark.parametrize("recipe", [*common.RECIPES, "int8"])
@pytest.mark.parametrize("sizes", [{"data": 1}, EVERY_AXIS], ids=["1", "8"])
@pytest.mark.exhaustive(unless="^1-current$")
def test_the_language_models_step_compiles_to_blackwells_kernels(sizes, recipe, quick_compiles):
    model = dataclasses.replace(TINY.model, width=256, mlp_width=256)
    job, mesh = (
        dataclasses.replace(TINY, model=model, length=256),
        compiler.gpu_mesh(AxisType.Explicit, "blackwell", **sizes),
    )
    trainer = train_lm.make_trainer(job, common.RECIPES.get(recipe, te.Int8(weight_gradient=True)), mesh)
    batch = corpus_for(job).training_batch(0, 0)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=trainer.batch_sharding), batch)
    kernels = compile_soundly(trainer.step, trainer.abstract_state, batch, chip="blackwell", mesh=mesh)
    products = [kernel.ptx for kernel in kernels if "matmul" in kernel.name]
    assert products
    assert all("tcgen05.mma" in ptx and ("block_scale" in ptx) == (recipe == "mxfp8") for ptx in products)


def _matrices_sent(way, recipe):
    op = functools.partial(mlp, recipe=recipe)
    return sent.matrices_sent(sent.compile_step(way, op, MLP["fsdp, sequence"], sent.mlp_shapes(), chip="blackwell"))


def matrices_sent(way, recipe):
    """In a new process, since over Auto axes the compiler calls back into the one that traced."""
    script = (
        "import pallas_te as te; from pallas_te.offline import isolation; isolation.claim('blackwell');"
        f"from tests.sharding.test_collectives_blackwell import _matrices_sent; print(_matrices_sent({way!r}, te.{recipe}()))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return ast.literal_eval(done.stdout)


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive
def test_with_one_orientation_every_mesh_gathers_a_gradient_once(way):
    assert matrices_sent(way, "CurrentScaling") == sent.MLP_COLLECTIVES["fsdp, sequence"]


@pytest.mark.parametrize("way", ["explicit", "auto"])
@pytest.mark.exhaustive
def test_mxfp8_gathers_codes_and_their_scales(way):
    matrices, expected = matrices_sent(way, "MXFP8"), sent.MLP_COLLECTIVES["fsdp, sequence"]
    assert matrices[sent.GATHER] == expected[sent.GATHER] + sent.X / 8  # The two casts of y's gradient differ.
    assert matrices.pop(("all-gather", 4)) == pytest.approx(matrices[sent.GATHER] / 32, abs=64)
    assert matrices.keys() == expected.keys()
