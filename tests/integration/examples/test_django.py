import json
import shutil

import pytest
from sqlalchemy import make_url

from tests.integration.examples.programs import EXAMPLES, ProcessRunner, connect_client
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port

WORKER_ARGUMENTS = ("-m", "stampbus", "consume", "--app=orders.worker:app")
TERMINATE_QUERY = """
    SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
    WHERE datname = %s AND application_name = 'django' AND state = 'idle'"""


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLES / "django_shop", tmp_path / "project", ignore=shutil.ignore_patterns("*.db*"))


def start_server(processes):
    port = find_free_port()
    processes.run("manage.py", "migrate", "--run-syncdb")
    processes.start("web", "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}")
    return connect_client(port)


def place_order_and_wait(client):
    (order_id,) = client.post("/orders", data={"email": "customer@example.com"}).json()["ids"]
    wait_until(lambda: client.get(f"/orders/{order_id}").json()["confirmed"], 60, interval=0.1)


def test_message_is_sent_on_commit_and_not_on_rollback(project):
    with ProcessRunner(project) as processes, start_server(processes) as client:
        assert client.post("/orders", data={"email": ["customer@example.com", "no address"]}).status_code == 400
        (order_id,) = client.post("/orders", data={"email": "customer@example.com"}).json()["ids"]
        assert json.loads(processes.run("-m", "stampbus", "stats", "--format=json"))["async"]["ready"] == 1
        processes.run(*WORKER_ARGUMENTS, "--limit=1")
        assert client.get(f"/orders/{order_id}").json() == {"confirmed": True}


def test_stale_database_connection_does_not_fail_attempt(project, postgres_server, queue_name):
    connection_settings = {
        "HOST": postgres_server.host,
        "PORT": postgres_server.port,
        "PASSWORD": postgres_server.password,
    }
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": queue_name,
        "USER": "stampbus",
        "OPTIONS": {"application_name": "django"},
        **connection_settings,
    }
    with open(project / "orders" / "settings.py", "a") as settings:
        print(f"DATABASES['default'] |= {database}", file=settings)
    dsn = make_url(postgres_server.dsn).set(database=queue_name).render_as_string(hide_password=False)
    config_path = project / "stampbus.yaml"
    config_path.write_text(config_path.read_text().replace("sqlite:///orders.db", dsn))
    with postgres_server.client() as admin, ProcessRunner(project) as processes:
        admin.execute(f'CREATE DATABASE "{queue_name}"')
        with start_server(processes) as client:
            processes.start("worker", *WORKER_ARGUMENTS)
            place_order_and_wait(client)
            wait_until(lambda: admin.execute(TERMINATE_QUERY, [queue_name]).fetchall())
            place_order_and_wait(client)
        assert "failed" not in processes.read_log("worker")
