"""Tells the core which packages make up Thunder, so that its messages can name one that is missing."""

from thunder_core import Catalog, hookimpl

_REQUIRED = {
    "prims": "thunder-prims",
    "torch_ops": "thunder-torch-ops",
    "passes": "thunder-passes",
    "autodiff": "thunder-autodiff",
    "python_frontend": "thunder-python-frontend",
    "torch_executor": "thunder-torch",
}
_OF_TORCH_COMPILE = {
    "fullgraph": 'For fullgraph=True, pass fallback="error".',
    "dynamic": 'For dynamic=True, pass cache="symbolic values", and for dynamic=False, cache="constant values".',
    "mode": 'For mode="reduce-overhead", pass use_cudagraphs=True, and for mode="max-autotune", autotune=True.',
    "backend": "To choose what runs the program, pass executors=.",
    "options": "Pass each option as a keyword of its own.",
    "disable": "To turn compilation off, set THUNDER_JIT=0.",
}


@hookimpl
def thunder_catalogs() -> list[Catalog]:
    return [
        Catalog(
            "thunder",
            required=_REQUIRED,
            executors=frozenset({"cudnn", "sdpa", "nvfuser", "triton", "cpu", "cudagraphs"}),
            fusers={"cpu": "thunder-cpu", "cuda": "thunder-triton"},
            foreign_options=_OF_TORCH_COMPILE | {"use_cudagraphs": "Install thunder-cudagraphs."},
        )
    ]
