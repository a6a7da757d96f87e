"""What users get when they install the package, rather than work in the checkout."""

import shutil
import subprocess
import sys
import zipfile

from tests.support.processes import ROOT


def test_a_wheel_built_from_the_source_archive_is_whole_and_its_demo_runs(tmp_path, spawn):
    source, installed, scratch = tmp_path / "source", tmp_path / "installed", tmp_path / "scratch"
    scratch.mkdir()
    shutil.copytree(ROOT / "wsqueue", source / "wsqueue", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.rst", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {str(path.relative_to(source)) for path in (source / "wsqueue").rglob("*") if path.is_file()}

    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    [wheel] = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    assert {name for name in packed if ".dist-info/" not in name} == files
    assert any(name.endswith("/LICENSE") for name in packed)

    options = ["--no-index", "--no-deps", "--no-compile", "--target", installed]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    outside = {"cwd": scratch, "env": {"PYTHONPATH": str(installed), "TMPDIR": str(scratch)}}
    assert spawn("import wsqueue; print(wsqueue.__path__[0])", **outside).line() == str(installed / "wsqueue")
    output = " ".join(" ".join(spawn(installed / "bin" / "wsqueue", "demo", **outside).finish(90)).split())
    assert "sent 1000 stored 1000 handled 1000 lost 0 doubled 0" in output and "replayed 1000 totalled 1000" in output
    assert not list(scratch.iterdir())
