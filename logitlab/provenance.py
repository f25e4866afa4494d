"""Which code produced a result."""

import hashlib
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import logitlab


@cache
def versions() -> dict[str, str]:
    """`source` is a digest of logitlab's own code, which tells two checkouts of one version apart."""
    digest = hashlib.sha256()
    for path in sorted(Path(logitlab.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    own = {"logitlab": logitlab.__version__, "source": digest.hexdigest()[:12], "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in ("numpy", "scipy", "numba", "pymc", "nutpie")}
