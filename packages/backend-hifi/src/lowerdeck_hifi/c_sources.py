"""The C that a HiFi folder draws on: the portable kernels, corrections to nnlib, and stand-ins."""

from importlib import resources

from lowerdeck.c_folder.kernels import Sources

C_FOLDER = resources.files("lowerdeck_hifi") / "c"

SOURCES = Sources(
    {name: C_FOLDER / name for name in ("kernels", "standins")}, prefixes=("xa_nn_", "get_softmax")
)
