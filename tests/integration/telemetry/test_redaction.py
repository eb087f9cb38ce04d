import json
import logging
from urllib.parse import quote, quote_plus

import pytest

from stampbus import App, UnrecoverableError
from stampbus._internal import redaction
from stampbus._internal.redaction import redact, register_secret
from stampbus.telemetry.logs import JsonFormatter
from stampbus.testing import Harness
from tests.support.apps.simple import Order


@pytest.fixture(autouse=True)
def isolate_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets_by_variant", {})


CREDENTIAL_TEMPLATES = [
    "amqp://shop:<>@rabbitmq/%2f",
    "amqp://guest:<>@rabbitmq",
    "redis://:<>@[::1]:6379",
    "redis://<>@redis",
    "redis%3A%2F%2Fother%3A<>%40redis",
    "other:<>@rabbitmq:5672",
    "redis://redis?sentinel_password=<>&dbindex=2",
    "host=db password=<> dbname=shop",
    "host=db password = '<>'",
    "Server=db;Pwd=<>;",
    "PGPASSWORD=<> psql",
    "RABBITMQ_DEFAULT_PASS=<>",
    "password: <>",
    "{'password': '<>'}",
    "{b'password': b'<>'}",
    '{"db_secret":"<>"}',
    r'"{\"password\": \"<>\"}"',
    "[('password', '<>')]",
    "config['password'] = '<>'",
    "['password' => '<>']",
    "<password><></password>",
    "Connection(host='db', password='<>')",
    "password=SecretStr('<>')",
    "SecretStr('<>')",
    "PlainCredentials('guest', '<>')",
    "PlainCredentials(username='other', password='<>')",
    "auth=('other', '<>')",
    "login: other/<>",
    "invalid credentials other:<>",
    "Invalid password '<>' for user shop",
    "the password is <>.",
    "cannot log in with <>.",
    "psql --password <>",
    "redis-cli -h redis -a <> ping",
    "requirepass <>",
    "ALTER ROLE other PASSWORD '<>'",
    "ACL SETUSER other on ><> +@all",
    "AUTH <>",
    "AUTH default <>",
    "HELLO 3 AUTH default <>",
    "('AUTH', 'default', '<>')",
    "[b'AUTH', b'<>']",
    "unknown command 'AUTH', with args beginning with: '<>'",
    "unknown command `HELLO`, with args beginning with: `3`, `AUTH`, `default`, `<>`, ",
    "unknown command 'HELLO', with args beginning with: '3' 'AUTH' 'default' '<>' ",
    "*2\r\n$4\r\nAUTH\r\n$5\r\n<>\r\n",
    r"b'*3\r\n$4\r\nAUTH\r\n$7\r\ndefault\r\n$5\r\n<>\r\n'",
    "rejected shop:<>",
    "rejected shop/<>",
    "db:5432:orders:shop:<>",
    "('shop', '<>')",
    r"response=b'\x00shop\x00<>'",
]


@pytest.mark.parametrize("password", ["guest", "password", "contraseña", "1234", "hunter2", "correct-horse-battery"])
def test_password_is_masked_wherever_it_is_a_credential(password):
    register_secret(password, "shop")
    actual = [redact(template.replace("<>", password)) for template in CREDENTIAL_TEMPLATES]
    assert actual == [template.replace("<>", "***") for template in CREDENTIAL_TEMPLATES]


@pytest.mark.parametrize(
    ("password", "text"),
    [
        ("guest", "guest checkout is disabled for the guest"),
        ("guest", "KeyError: 'guest'"),
        ("guest", "{'role': 'guest', 'user': 'guest'} role=guest session:guest"),
        ("guest", "no mailbox guest@example.com"),
        ("guest", "password reset for guest; boarding pass guest; bypass=guest; author: guest"),
        ("guest", "password=guesthouse"),
        ("guest", "ACCESS_REFUSED - access to vhost '/' refused for user 'guest'"),
        ("stampbus", 'no such table: stampbus_messages\n  File "/app/stampbus/worker/job.py"'),
        ("postgres", 'password authentication failed for user "postgres"'),
        ("postgres", "postgres://postgres@postgres:5432/postgres"),
        ("redis", "redis.exceptions.ConnectionError: Error 111 connecting to redis:6379"),
        ("rabbitmq", "amqp://rabbitmq:5672"),
        ("password", "invalid username-password pair; password authentication failed"),
        ("Secret", "the Secret prod/brokers has no such key"),
        ("1234", "order 1234 failed at line 1234"),
    ],
)
def test_ordinary_word_is_kept_in_unrelated_text(password, text):
    register_secret(password, "shop")
    assert redact(text) == text


@pytest.mark.parametrize(
    "password", ["gUeSt", "guest1", "xkqzjwpv", "correcthorsebattery", "83920174", "two words", "p@ss w/\"r'd+é\\"]
)
def test_other_passwords_are_masked_in_any_text_and_encoding(password):
    register_secret(password)
    variants = [password, quote(password, safe=""), quote_plus(password), json.dumps(password)[1:-1]]
    variants += [repr(password)[1:-1], repr(password.encode())[2:-1]]
    assert {redact(f"before {variant} after") for variant in variants} == {"before *** after"}


def test_name_of_log_field_marks_its_value_as_a_credential():
    register_secret("guest")
    record = logging.makeLogRecord({"msg": "connecting", "broker_password": "guest", "role": "guest"})
    fields = json.loads(JsonFormatter().format(record))
    assert (fields["broker_password"], fields["role"]) == ("***", "guest")


def test_stored_failure_masks_configured_word_only_as_a_credential():
    app = App({"transports": {"async": "amqp://guest:guest@127.0.0.1"}, "routing": {"*": "async"}})

    @app.handler
    def reject_order(message: Order):
        raise UnrecoverableError("guest checkout is disabled; amqp://guest:guest@127.0.0.1 rejected guest/guest")

    with Harness(app) as harness:
        app.dispatch(Order())
        harness.drain(raise_failures=False)
        [failure] = harness.failures
    expected = "guest checkout is disabled; amqp://guest:***@127.0.0.1 rejected guest/***"
    assert failure.error_message == expected
    assert expected in failure.traceback
