import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_rendered_example_passes_stampbus_debug(tmp_path):
    programs, config = Path(sys.executable).parent, tmp_path / "stampbus.yaml"
    config.write_bytes(
        subprocess.check_output([programs / "stampbus-operator", "render", "--in-memory", ROOT / "manifests/example"])
    )
    variables = os.environ | {"PYTHONPATH": str(ROOT / "examples"), "STAMPBUS_CONFIG": str(config)}
    assert "async" in subprocess.check_output(
        [programs / "stampbus", "debug", "--app=shop:app"], env=variables, text=True
    )
