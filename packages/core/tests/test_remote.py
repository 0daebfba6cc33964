"""An object in a worker process survives errors, and a crash of the process becomes an error."""

import os
from collections import deque

import pytest
import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Remote


def test_objects_live_on_through_errors_and_a_crash_becomes_an_error():
    queue = Remote(deque)
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    sent = [image, image[0, :, ::2].bfloat16(), torch.tensor(True), torch.empty(0, 3)]
    queue.call("append", sent)
    with pytest.raises(LowerdeckError, match="not in deque"):
        queue.call("remove", 5)
    returned = queue.call("pop")
    assert all(map(torch.equal, returned, sent))
    assert returned[0].stride() == image.stride()

    with pytest.raises(LowerdeckError, match=r"crashed \(exit status 7\)"):
        Remote(os._exit, 7)
    assert not queue.is_alive
    assert Remote(deque, [1, 2]).call("pop") == 2
