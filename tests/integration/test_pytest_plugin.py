import os
import subprocess
import sys
import tomllib


def test_pytest_plugin_imports_stampbus_only_for_its_fixture(tmp_path, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    (tmp_path / "test_user.py").write_text("""
import sys

def test_import():
    assert "stampbus" not in sys.modules

def test_fixture(stampbus_harness):
    global app, Order
    from tests.support.apps.simple import Order, create_queued_app
    app = create_queued_app("sqlite:///bus.db")
    harness = stampbus_harness(app)
    app.dispatch(Order())
    assert harness.sent() == [Order()]

def test_teardown():
    assert app.reloader.endpoints["async"].driver.durable
""")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", project["entry-points"]["pytest11"]["stampbus"]],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(pytestconfig.rootpath)},
        capture_output=True,
        text=True,
    )
    assert "3 passed" in result.stdout, result.stdout + result.stderr
