"""Time the lookup beside that of an earlier commit, in one run.

python tools/against.py COMMIT [DEVICE]
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mouse_feats.bench.lookup import bench_lookup, format_lookup

NAME = "earlier_feats"


def main(commit: str, device: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "package.zip")
        tree = f"{commit}:mouse_feats"
        subprocess.run(["git", "archive", f"--prefix={NAME}/", "-o", archive, tree], check=True)
        shutil.unpack_archive(archive, folder)
        for module in Path(folder).rglob("*.py"):
            source = module.read_bytes()  # the stamps of stored files keep our name
            module.write_bytes(re.sub(rb"\bmouse_feats\b(?!\.\{kind)", NAME.encode(), source))
        sys.path.append(folder)
        print(format_lookup(bench_lookup(device, against=NAME)))


if __name__ == "__main__":
    main(*sys.argv[1:])
