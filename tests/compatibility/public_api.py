"""The Python names of the released commit that programs may use. Later versions add names and remove none.

A key is a path of attributes, and its value lists the parameters, or is None for a name that is not called. `_` is a
positional parameter whose name is not public. `*` starts the keyword-only parameters, and `=` marks a default.
"""

_DISPATCH_METHODS = {
    "dispatch": "message *stamps",
    "adispatch": "message *stamps",
    "dispatch_many": "messages *stamps",
    "adispatch_many": "messages *stamps",
}

STAMP_FIELDS = {
    "BusNameStamp": "bus_name",
    "CorrelationStamp": "id",
    "DeduplicateStamp": "key ttl=",
    "DelayStamp": "delay",
    "DispatchAfterCurrentBusStamp": "",
    "DuplicateStamp": "transport_name original_id",
    "ErrorDetailsStamp": "exception_class exception_message",
    "HandledStamp": "result handler_name",
    "MessageIdStamp": "id",
    "ReceivedStamp": "transport_name",
    "RedeliveryStamp": "retry_count",
    "ScheduledStamp": "schedule tick",
    "SentStamp": "transport_name",
    "SentToFailureTransportStamp": "original_receiver_name",
    "TransportMessageIdStamp": "id",
    "TransportNamesStamp": "transport_names",
    "ValidationStamp": "groups",
}

ERROR_NAMES = [
    "ConfigError",
    "DecodeError",
    "DeferredDispatchError",
    "EncodeError",
    "HandlerFailedError",
    "NoHandlerError",
    "NoSenderError",
    "RecoverableError",
    "StampbusError",
    "TransportError",
    "UnrecoverableError",
    "ValidationFailedError",
]

SIGNATURES = {
    "stampbus": {
        **dict.fromkeys(ERROR_NAMES),
        **STAMP_FIELDS,
        **{f"{name}.{method}": value for name in ("App", "Bus") for method, value in _DISPATCH_METHODS.items()},
        "App": "config= * session_factory= drivers=",
        "App.bus": "name",
        "App.close": "",
        "App.correlation": "correlation_id",
        "App.handler": "_= * bus= priority= from_transport= handles= name=",
        "App.message": "_= * name= transport= aliases=",
        "App.middleware": "_= * name=",
        "App.outbox": "session",
        "App.retry_strategy": "name strategy",
        "Envelope": "message stamps=",
        "Envelope.all": "_=",
        "Envelope.last": "_",
        "Envelope.message": None,
        "Envelope.with_stamps": "*stamps",
        "Envelope.without_all": "_",
        "Envelope.wrap": "message *stamps",
        "InGroup": "group *constraints",
        "LogContextFilter.filter": "record",
        "Next": None,
        "NonSendableStamp": None,
        "RecoverableError": "*args delay=",
        "RetryStrategy.is_retryable": "envelope error",
        "RetryStrategy.waiting_time": "envelope error",
        "Stamp": None,
        "Transport": None,
        "TransportError": "reason * outcome_unknown=",
        "Worker": (
            "app transports= * concurrency= limit= failure_limit= memory_limit= time_limit= sleep= status_port="
        ),
        "Worker.run": "",
        "Worker.stop": "",
        "wait_for": "awaitable",
    },
    "stampbus.telemetry": {"configure_logging": "", "configure_tracing": ""},
    "stampbus.testing": {
        "Harness": None,
        "Harness.adrain": "*transports raise_failures= max_attempts=",
        "Harness.drain": "*transports raise_failures= max_attempts=",
        "Harness.envelopes": "* transport=",
        "Harness.failures": None,
        "Harness.sent": "_= * transport=",
        "assert_all_routed": "app * except_for=",
    },
    "stampbus.transports": {
        "Browser.pages": "",
        "Browser.remove": "messages",
        "Delivery": "id payload redelivered= receipt=",
        "Depth": "ready in_flight= delayed= next_due= oldest_age=",
        "Driver": "create options= read_dsn= durable= * has_store=",
        "Dsn": "scheme hosts= username= password= path= query=",
        "Dsn.parse": "text",
        "Dsn.segments": None,
        "Outgoing": "payload delay=",
        "Stored": "payload delay= receipt=",
        "Transport.browse": "",
        "Transport.close": "",
        "Transport.depth": "",
        "Transport.fetch": "limit wait",
        "Transport.pause": "",
        "Transport.release": "deliveries",
        "Transport.renew": "deliveries",
        "Transport.send": "messages",
        "Transport.settle": "deliveries",
        "Transport.setup": "",
        "TransportOptions": "* queue_name auto_setup= timeout= redeliver_timeout= handler_timeout= unknown_type_grace=",
        "TransportSpec": "dsn options serializer= holds_failures=",
    },
}

FAILURES_SIGNATURES = {
    "find": "_=",
    "retry": "_= * to= rate= limit= on_progress=",
    "remove": "_ * on_progress=",
}

_FILTER_FLAGS = "--type --error --since --transport"
COMMAND_FLAGS = {
    "": "--version",
    "consume": "--all --concurrency --limit -l --failure-limit -f --memory-limit -m --time-limit -t --recycle --sleep "
    "--status-port",
    "debug": "--format",
    "dispatch": "--transport --delay --bus --correlation-id",
    "failed show": f"--verbose -v --stats --max --page --format {_FILTER_FLAGS}",
    "failed retry": f"--all --to --rate --force {_FILTER_FLAGS}",
    "failed remove": f"--all --force {_FILTER_FLAGS}",
    "move": "",
    "schedule": "",
    "setup": "",
    "stats": "--format",
}
