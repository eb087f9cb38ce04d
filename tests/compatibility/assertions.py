"""Expected values for the messages of program/shop.py."""

RETRY_ERROR = ["RuntimeError", "injected error: Zahlung abgelehnt ü"]

# By label: the stamps that differ from those of a first attempt on the transport `orders`.
_SPECIFIC_STAMPS = {
    "event": {"BusNameStamp": ["events"]},
    "unique": {"DeduplicateStamp": ["order-7"]},
    "retried": {"RedeliveryStamp": [1], "ErrorDetailsStamp": RETRY_ERROR},
    "failed": {"SentToFailureTransportStamp": ["orders"]},
    "deferred-rerouted": {"ReceivedStamp": ["relayed"]},
    "outbox": {"ReceivedStamp": ["relayed"]},
    "suspect": {"ReceivedStamp": ["suspects"]},
    "symfony-ready": {"ReceivedStamp": ["invoices"]},
    "symfony-delayed": {"ReceivedStamp": ["invoices"]},
    "symfony-retried": {"ReceivedStamp": ["invoices"], "RedeliveryStamp": [1], "ErrorDetailsStamp": RETRY_ERROR},
    "symfony-failed": {"ReceivedStamp": ["invoices"], "SentToFailureTransportStamp": ["invoices"]},
}


def assert_event_is_intact(event):
    """The handler saw every field and every stamp that the message with this label was sent with."""
    label = event["label"]
    expected_stamps = {
        "MessageIdStamp": [f"id-{label}"],
        "CorrelationStamp": [f"correlation-{label}"],
        "BusNameStamp": ["commands"],
        "ValidationStamp": [["checkout", "export"]],
        "TenantStamp": [["first", "Decimal('1.10')"], ["zweiter Mandant ü", "Decimal('2.20')"]],
        "ReceivedStamp": ["orders"],
        "RedeliveryStamp": None,
    } | _SPECIFIC_STAMPS.get(label, {})
    if label == "suspect":
        del expected_stamps["RedeliveryStamp"]  # Whether the recorded crash costs an attempt is the worker's policy.
    actual_stamps = {name: event["stamps"].get(name) for name in expected_stamps}
    assert actual_stamps == expected_stamps, f"{label}: got {actual_stamps}, expected {expected_stamps}"
    assert event["changed_fields"] == {}, f"{label}: changed fields {event['changed_fields']}"


def assert_contains(actual, expected, path="document"):
    """`actual` equals `expected`, except that a mapping at any depth may have further keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks the key {key!r}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"
