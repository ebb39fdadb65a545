import os

# Test processes run side by side; torch's idle threads would spin on each other's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from mouse_feats.bench.lab import chromium
from mouse_feats.cli import main
from mouse_feats.core.errors import DataError

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and expected values, which is not part of the project."""
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("MOUSE_FEATS_SHARED", default))
    if not folder.is_dir():
        pytest.skip(f"no real data at {folder}; set MOUSE_FEATS_SHARED to its folder")
    return folder.resolve()


@pytest.fixture(scope="module")
def browser():
    """Chromium. Without it a test skips, but in CI, where it fails."""
    with ExitStack() as stack:
        try:
            found = stack.enter_context(chromium())
        except DataError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
        yield found


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, request):
    """Run a command in an empty folder. With `error`, it must fail in one line that says so."""
    monkeypatch.chdir(tmp_path)
    tiny = getattr(request.module, "TINY", {})
    (tmp_path / "tiny.toml").write_text("".join(f"{k} = {v}\n" for k, v in tiny.items()))

    def run(command, error=None):
        code, said = main(command.split()), capsys.readouterr()
        assert code == (error is not None), said.err
        if error is not None:
            assert error in said.err.rpartition("error: ")[2]
            assert said.err.rpartition("error: ")[2].count("\n") == 1
        return said.out

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
