"""The Triton kernel without a GPU.

Triton changes how torch behaves, so it lives in a folder of its own, which `make test-all` fills,
and only the subprocesses here see it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]

COMPILE = """
import sys

sys.modules["pydantic"] = None  # as on a GPU machine that lacks it

import triton
from triton.backends.compiler import GPUTarget

from mouse_feats.lookup.rows import row_width
from mouse_feats.lookup.triton_kernel import _BLOCK, _kernel, _windows
from mouse_feats.lookup.windows import WINDOW_KEYS

kernel = _kernel(_windows)
for kind, parts in [("fp32", 11), ("fp16", 1), ("bf16", 35)]:
    sizes = dict(PARTS=parts, WIDTH=row_width(parts), BLOCK=_BLOCK, OF_VIDEO=4, OF_MOUSE=5)
    types = (
        dict.fromkeys(kernel.arg_names, "*i64")
        | {"rows": "*i32", "seconds_bits": "i64"}
        | dict.fromkeys(["stretched", "size", "samples", "n_videos", "n_mice", "n_tracks"], "i32")
        | dict.fromkeys(["fps", "frames", "stretch", "times"], "*fp64")
        | dict.fromkeys(WINDOW_KEYS, f"*{kind}")
        | dict.fromkeys(sizes, "constexpr")
    )
    signature = {name: types[name] for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, sizes)
    for card in (80, 90):
        built = triton.compile(source, target=GPUTarget("cuda", card, 32))
        assert built.asm["cubin"].startswith(b"\\x7fELF")
        assert f".target sm_{card}" in built.asm["ptx"]
"""


@pytest.fixture
def run_with_triton(tmp_path):
    folder = Path(os.environ.get("MOUSE_FEATS_TRITON", ROOT / ".venv" / "triton"))
    if not (folder / "triton").is_dir():
        pytest.skip(f"no Triton in {folder}; `make test-all` installs it")

    def run(*arguments, interpret):
        env = os.environ | {"PYTHONPATH": str(folder), "TRITON_CACHE_DIR": str(tmp_path)}
        env["TRITON_INTERPRET"] = str(int(interpret))
        subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, check=True, timeout=900)

    return run


def test_the_interpreted_kernel_passes_the_lookup_tests(run_with_triton):
    """Expected windows, random cases and precision. pytest fails if it selects nothing."""
    chosen = "tests/test_lookup.py", "-k", "triton", "-m", "not gpu"
    run_with_triton("-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, interpret=True)


def test_the_kernel_compiles_for_a100_and_h100(run_with_triton):
    run_with_triton("-c", COMPILE, interpret=False)
