"""The package works as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

TRAIN_A_LAYER = """
import jax
import optax
from flax import nnx

import pallas_te
from pallas_te.layers.nnx import Dense

layer = Dense(32, 16, recipe=pallas_te.CurrentScaling(), rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(layer, optax.sgd(2.0), wrt=nnx.Param)

@nnx.jit
def step(layer, optimizer):
    x = jax.random.normal(jax.random.key(1), (128, 32))
    loss, gradients = nnx.value_and_grad(lambda layer: ((layer(x) - x[:, :16]) ** 2).mean())(layer)
    optimizer.update(layer, gradients)
    return loss

losses = [float(step(layer, optimizer)) for _ in range(30)]
print(pallas_te.__file__, losses[0], losses[-1], sep="\\n")
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, requirement, cwd=folder)
    return site


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's package, so that changes count before they are committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "pallas_te", folder / "pallas_te")
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":  # A file, in a linked worktree.
            shutil.copy(file, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *command, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def from_a_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, repository, cwd=folder)
    (wheel,) = folder.glob("pallas_te-*-py3-none-any.whl")
    return install(wheel, folder)


@pytest.fixture(scope="module")
def from_a_git_url(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("git"))


@pytest.mark.parametrize("source", ["from_a_wheel", "from_a_git_url"])
@pytest.mark.exhaustive(unless="wheel")
def test_an_installed_copy_trains_a_layer(source, request, tmp_path):
    site = request.getfixturevalue(source)
    output = run(sys.executable, "-c", TRAIN_A_LAYER, cwd=tmp_path, PYTHONPATH=str(site), JAX_PLATFORMS="cpu")
    imported, first, last = output.splitlines()
    assert Path(imported).is_relative_to(site)
    assert float(last) < float(first) / 100


def test_the_wheel_installs_the_command(from_a_wheel, tmp_path):
    usage = run(from_a_wheel / "bin" / "pallas-te", "--help", cwd=tmp_path, PYTHONPATH=str(from_a_wheel))
    assert "check" in usage
    assert "bench" in usage
