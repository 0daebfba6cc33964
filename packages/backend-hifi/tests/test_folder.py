"""The generated C folder, used as a firmware author would use it."""

import re
import shutil
import subprocess

import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck_hifi.c_sources import SOURCES

HOSTILE_NAMES = [
    "*/ int x; /*",
    "what??/",
    "back\\",
    "two\nlines\r",
    "größe 模型",
    "@name@ %s",
    "a b",
    "a_b",
]


def small_cnn(**options):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)).eval()
    inputs = (randn(1, 3, 5, 5),)
    quantize = ld.Quantize("int8", [inputs], io="int8")
    return ld.compile(model, inputs, "hifi5", quantize=quantize, **options)


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_the_folder_is_reproducible_and_holds_only_what_is_used(tmp_path):
    for name in ("first", "second"):
        torch.manual_seed(0)
        small_cnn().save(tmp_path / name)
    files = texts(tmp_path / "first")
    assert files == texts(tmp_path / "second")
    code = "".join(text for path, text in files.items() if path.endswith((".c", ".h")))
    assert set(re.findall(r"xa_nn_\w+", code)) == {
        "xa_nn_transpose_8_8",
        "xa_nn_conv2d_std_getsize",
        "xa_nn_conv2d_std_v2_per_chan_sym8sxasym8s",
        "xa_nn_matmul_v2_per_chan_sym8sxasym8s_asym8s",
    }
    assert not re.search(r"alloc\(", code)
    assert "/* 3: linear */" in files["model.c"]
    assert re.search(r"#define MODEL_OUTPUT_0_SCALE [\d.e-]+f\n", files["model.h"])


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(9, 9) for name in HOSTILE_NAMES})
        self.register_buffer("größe", randn(9))

    def forward(self, inputs):
        x = sum(inputs.values()) + self.größe
        for layer in self.layers.values():
            x = layer(x)
        self.größe.copy_(x)
        return x


def test_any_names_give_clean_c(self_test, tmp_path):
    model = Named().eval()
    # Export itself cannot take every name, so they are put into its records afterwards.
    names = dict(zip("abcdefgh", HOSTILE_NAMES, strict=True))
    model.layers = nn.ModuleDict(zip(names, model.layers.values(), strict=True))
    exported = torch.export.export(model, ({"int": randn(9), "INT": randn(9), "*/ é": randn(9)},))
    for node in exported.graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        for key, (path, kind) in stack.items():
            stack[key] = names.get(path.removeprefix("layers."), path), kind
    assert self_test(ld.compile(exported, target="hifi4"), "-trigraphs", sanitized=True) == 0
    source = (tmp_path / "saved/model.c").read_text(encoding="ascii")
    assert "/* <U+002A>/ int x; /<U+002A>: linear" in source
    assert "/* two<U+000A>lines<U+000D>: linear" in source


TWO_MODELS = """
#include "counter.h"
#include "eyes.h"

#define ARENA(name, bytes) static unsigned char name[bytes] __attribute__((aligned(16)))
ARENA(left, COUNTER_ARENA_BYTES);
ARENA(right, COUNTER_ARENA_BYTES + 1);
ARENA(other, EYES_ARENA_BYTES);

static float add(void *arena, float x)
{
    *counter_input_x(arena) = x;
    return counter_run(arena) == COUNTER_OK ? *counter_output_0(arena) : -1;
}

int main(void)
{
    if (counter_init(NULL, sizeof left) != COUNTER_BAD_ARENA) return 1;
    if (counter_init(left, sizeof left - 1) != COUNTER_BAD_ARENA) return 2;
    if (counter_init(right + 1, sizeof left) != COUNTER_BAD_ARENA) return 3;
    if (counter_init(left, sizeof left) || counter_init(right, sizeof right)) return 4;
    if (add(left, 1) != 6 || add(right, 10) != 15 || eyes_self_test(other, sizeof other)) return 5;
    if (add(left, 1) != 7 || counter_reset(left) || add(left, 2) != 7) return 6;
    return add(right, 1) != 16;
}
"""


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([5.0]))

    def forward(self, x):
        return self.total.add_(x).clone()


def test_two_models_and_two_instances_link_into_one_firmware(build_and_run, tmp_path):
    small_cnn(options={"name": "eyes"}).save(tmp_path / "a")
    counter = ld.compile(Counter().eval(), (randn(1),), "hifi4", options={"name": "counter"})
    counter.save(tmp_path / "b")
    (tmp_path / "main.c").write_text(TWO_MODELS)
    includes = [f"-I{tmp_path / folder}" for folder in "ab"]
    assert build_and_run(*includes, *tmp_path.rglob("*.c"), sanitized=True) == 0


def mock_nnlib(folder, program, extra_scratch):
    """Write a mock nnlib from our stand-ins, and return the compiler arguments that use it."""
    functions = [*program.report.kernel_calls, "xa_nn_conv2d_std_getsize"]
    folder.mkdir()
    headers = SOURCES.headers_for(functions)
    for path, text in headers.items():
        text = text.replace("static int xa_nn_", "int xa_nn_")
        greedy = text.replace(
            "return ld_convolution_scratch", f"return {extra_scratch} + ld_convolution_scratch"
        )
        (folder / path.removeprefix("standins/")).write_text(greedy)
    prototypes = re.findall(r"int xa_nn_[^{]*\)", "".join(headers.values()))
    (folder / "xa_nnlib_api.h").write_text("".join(f"{each};\n" for each in prototypes))
    includes = ["stdint.h", "string.h", *(path.removeprefix("standins/") for path in headers)]
    (folder / "nnlib.c").write_text("".join(f'#include "{each}"\n' for each in includes))
    return "-DLOWERDECK_USE_NNLIB", f"-I{folder}", folder / "nnlib.c"


def test_init_fails_if_the_real_library_wants_more_scratch(self_test, tmp_path, capfd):
    program = small_cnn()
    flags = mock_nnlib(tmp_path / "nnlib", program, extra_scratch=16)
    assert self_test(program, *flags) == 1
    assert "failed with status 2" in capfd.readouterr().out
    larger = program.report.memory.scratch_bytes + 16
    assert self_test(program, *flags, f"-DMODEL_SCRATCH_BYTES={larger}") == 0


def test_cmake_builds_it_with_the_stand_ins_or_a_library(cc, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path, stdout=subprocess.DEVNULL)

    def build_and_test(*settings):
        run("cmake", "-S", "a model", "-B", "build", *settings)
        run("cmake", "--build", "build")
        run(tmp_path / "build/model_self_test")

    program = small_cnn()
    program.save(tmp_path / "a model")
    build_and_test()
    run(*cc, "-c", mock_nnlib(tmp_path / "nnlib", program, extra_scratch=0)[-1], "-o", "nnlib.o")
    shutil.rmtree(tmp_path / "a model/standins")
    settings = {"LOWERDECK_USE_NNLIB": "ON", "NNLIB_INCLUDE_DIRS": tmp_path / "nnlib"}
    settings["NNLIB_LIBRARY"] = tmp_path / "nnlib.o"
    build_and_test(*(f"-D{name}={value}" for name, value in settings.items()))


def test_own_float_kernels_vectorize(tmp_path, self_test):
    def model(x, y):
        return (
            x.abs() ** y,
            x % y,
            x.exp(),
            x.maximum(y),
            F.gelu(x),
            x.mean(0),
            x.mean(1),
            F.layer_norm(x, (256,)),
        )

    program = ld.compile(testing.as_module(model), (randn(9, 256), randn(9, 256)), "hifi4")
    assert self_test(program, sanitized=True) == 0
    flags = ["-O3", "-fno-trapping-math", "-fopt-info-vec-optimized", "-c", "-o", "model.o"]
    # Only GCC reports its vectorized loops in this way.
    command = ["gcc", "-std=c99", *flags, "saved/model.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    vectorized = set()
    for path, line in re.findall(r"(saved/kernels/\S+\.h):(\d+):.*loop vectorized", done.stderr):
        before = "\n".join((tmp_path / path).read_text().splitlines()[: int(line)])
        vectorized.add(re.findall(r"^static \w+ ld_(\w+)", before, re.MULTILINE)[-1])
    names = ("pow", "remainder", "exp", "gelu", "layer_norm", "maximum")
    assert vectorized >= {"column_sums", "moments_about", *(f"{name}_f32" for name in names)}
