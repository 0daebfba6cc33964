"""A model's assertions fail the call, in Python and in firmware."""

import pytest
import torch
from torch import nn

import lowerdeck as ld

pytestmark = pytest.mark.usefixtures("cc")

MESSAGE_TO_ESCAPE = 'größe7 "); */ \\ ??/ %s @name@\nnext'


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        torch._assert_async((x >= 0).all(), "negative reading")
        torch._assert_async((x < 2).all(), MESSAGE_TO_ESCAPE)
        return self.layer(x)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_each_assertion_raises_with_its_own_message(scheme):
    model, x = Checked().eval(), torch.tensor([0.5, 1.0, 1.5])
    quantize = ld.Quantize(scheme, [(x,), (x * 0.1,)]) if scheme else None
    program = ld.compile(model, (x,), "hifi5", quantize=quantize)
    for wrong, message in ((-1.0, "negative reading"), (3.0, MESSAGE_TO_ESCAPE)):
        with pytest.raises(ld.LowerdeckError) as caught:
            program.run(torch.tensor([0.5, 1.0, wrong]))
        assert message in str(caught.value)
    torch.testing.assert_close(program.run(x), model(x), atol=0.1 if scheme else 1e-6, rtol=0)


FIRMWARE = """
#include <stdio.h>
#include "model.h"

int main(void)
{
    static unsigned char arena[MODEL_ARENA_BYTES] __attribute__((aligned(MODEL_ALIGNMENT)));
    if (model_init(arena, sizeof arena) || model_check_message(MODEL_BAD_ARENA)) return 1;
    for (int i = 0; i < MODEL_INPUT_X_COUNT; i++) model_input_x(arena)[i] = 3;
    const int status = model_run(arena);
    return status > MODEL_CHECK_FAILED || puts(model_check_message(status)) < 0;
}
"""


def test_firmware_gets_a_status_and_the_message(build_and_run, tmp_path, capfd):
    ld.compile(Checked().eval(), (torch.ones(3),), "hifi4").save(tmp_path / "model")
    (tmp_path / "main.c").write_text(FIRMWARE)
    assert build_and_run(f"-I{tmp_path / 'model'}", *tmp_path.rglob("*.c")) == 0
    assert MESSAGE_TO_ESCAPE in capfd.readouterr().out
