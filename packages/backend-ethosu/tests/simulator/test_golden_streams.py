"""Streams and results that Arm published with a board's SDK: a check independent of TOSA."""

import numpy as np
import pytest

from lowerdeck_ethosu.blob import Blob, IoTensor
from lowerdeck_ethosu.simulator import Simulator


@pytest.mark.parametrize("npu", ["u55-128", "u55-256", "u85-256"])
def test_keyword_spotting(pytestconfig, npu):
    path = pytestconfig.rootpath.parent / "shared" / "ethosu" / f"golden-{npu}.npz"
    if not path.exists():
        pytest.skip(f"The golden streams are not part of the repository, and {path} is absent.")
    golden = np.load(path)
    blob = Blob(
        golden["commands"].tobytes(),
        golden["constants"].tobytes(),
        scratch_bytes=1 << 17,
        inputs=[IoTensor(golden["input"].shape, 1, int(golden["input_offset"]))],
        outputs=[IoTensor(golden["expected"].shape, 1, int(golden["output_offset"]))],
    )
    simulator = Simulator(blob, fast_scratch_bytes=1 << 17)
    assert simulator.npu.name == f"ethos-{npu}"
    for _ in range(2):
        np.testing.assert_array_equal(simulator.run([golden["input"]])[0], golden["expected"])
