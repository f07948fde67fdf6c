"""JAX's persistent compilation cache over Auto axes."""

import os
import subprocess
import sys

SETTING = "jax_remove_custom_partitioning_ptr_from_cache_key"
PROGRAM = """
import jax, numpy as np, pallas_te as te
mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
with jax.set_mesh(mesh):
    x = jax.device_put(np.ones((8, 8), np.float32), jax.P("data"))
    jax.jit(lambda x: te.dense(te.dense(x, x), x))(x)
"""


def run(cache, **settings):
    settings |= {"jax_compilation_cache_dir": cache, "jax_persistent_cache_min_compile_time_secs": 0}
    settings |= {"jax_platforms": "cpu", "jax_num_cpu_devices": 2}
    environment = os.environ | {name.upper(): str(value) for name, value in settings.items()}
    command = [sys.executable, "-W", "always", "-c", PROGRAM]
    stderr = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    return stderr, {path.name for path in cache.glob("*-cache")}


def test_the_user_is_told_once_of_the_setting_that_makes_it_hit(tmp_path):
    stderr, _ = run(tmp_path / "default")
    assert stderr.count(SETTING) == 1
    (stderr, first), (_, second) = (run(tmp_path / "set", **{SETTING: True}) for _ in range(2))
    assert SETTING not in stderr
    assert first
    assert second == first
