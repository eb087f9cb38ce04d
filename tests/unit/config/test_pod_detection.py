import pytest

from stampbus import App, ConfigError


@pytest.fixture(autouse=True)
def pod_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STAMPBUS_CONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")


def test_app_without_config_is_rejected_in_pod():
    with pytest.raises(ConfigError, match=r"stampbus.io/inject.*STAMPBUS_CONFIG.*App\(\{\}\)"):
        App()


def test_empty_mapping_opts_out():
    assert not App({}).reloader.config.transports


def test_default_file_is_used_in_pod(tmp_path):
    (tmp_path / "stampbus.yaml").write_text("transports: {async: 'in-memory://'}")
    assert "async" in App().reloader.config.transports
