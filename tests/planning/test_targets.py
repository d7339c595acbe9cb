import json
import os
import subprocess
import sys

import pytest

from ddpx.backends.xla.planning import compiler
from ddpx.planning.targets import TARGETS
from tests.harness import needs_libtpu

COUNT = """
import json, sys
from ddpx.planning.targets import TARGETS
from ddpx.backends.xla.planning.compiler import absent_devices

targets = [TARGETS[name] for name in sys.argv[1:]]
print(json.dumps([len(absent_devices("tpu", t.chip.generation, t.shape, t.wraps)) for t in targets]))
"""


@needs_libtpu
@pytest.mark.parametrize("generation", ["v4", "v5e", "v5", "v6e"])
def test_libtpu_knows_every_slice_and_finds_one_device_a_chip(generation):
    chips = {name: target.chips for name, target in TARGETS.items() if target.chip.generation == generation}
    environment = os.environ | compiler.environment("tpu", generation)
    output = subprocess.check_output([sys.executable, "-c", COUNT, *chips], env=environment, timeout=120)
    assert json.loads(output) == list(chips.values()) == [4, 8, 16, 32, 64, 128, 256]
