"""These tests are collected only on Windows. `scripts/windows` runs them under Wine."""

import sys
import tempfile

import pytest

collect_ignore_glob = []
if sys.platform != "win32":
    collect_ignore_glob.append("test_*.py")


@pytest.fixture(scope="package", autouse=True)
def home(tmp_path_factory):
    """The folder of a user with a Chinese name. The temporary folder, the log and the build cache lie in it too."""
    folder = tmp_path_factory.mktemp("users") / "张 伟"
    (folder / "临时").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("TMP", "TEMP", "TMPDIR"):
            patch.setenv(variable, str(folder / "临时"))
        patch.setattr(tempfile, "tempdir", None)
        patch.setenv("INLAY_LOG_DIR", str(folder / "日志"))
        patch.setenv("INLAY_CACHE_DIR", str(folder / "缓存"))
        for variable in ("PYTHONIOENCODING", "PYTHONUTF8"):
            patch.delenv(variable, raising=False)
        yield folder
