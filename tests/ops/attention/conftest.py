import jax
import pytest

from pallas_te.ops.attention import cudnn, xla

_block_size = jax.make_user_context(None)  # Keeps traces with different sizes apart.


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (cudnn, xla):
        monkeypatch.setattr(module, "QUERIES_PER_BLOCK", 4)
    with _block_size(4):
        yield
