"""A checkpoint opens under another Python than the one that saved it."""

import io
from pathlib import Path

import pytest
from torch import _weights_only_unpickler

from ddpx.checkpoint import folder_format, reading

pytestmark = pytest.mark.eager


@pytest.mark.parametrize("module", [b"pathlib", b"pathlib._local"])
def test_a_path_loads_under_either_of_its_names(module, tmp_path):
    saved = b"\x80\x02c" + module + b"\nPosixPath\nX\x04\x00\x00\x00data\x85R."
    (index := tmp_path / "index").write_bytes(saved)
    assert folder_format.unpickle(index) == Path("data")
    with reading.allowing_plain_data():
        assert _weights_only_unpickler.load(io.BytesIO(saved)) == Path("data")
