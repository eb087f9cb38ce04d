"""The custom resources. To add one, write its model, list it here and run `stampbus-operator crds`."""

from typing import Any

from stampbus_operator.api.v1alpha1.app import MessageApp
from stampbus_operator.api.v1alpha1.base import Json, Resource
from stampbus_operator.api.v1alpha1.failed_message import FailedMessage, FailedMessageRetry
from stampbus_operator.api.v1alpha1.route import MessageRoute
from stampbus_operator.api.v1alpha1.topic import MessageTopic
from stampbus_operator.api.v1alpha1.transport import MessageTransport

__all__ = [
    "RESOURCES",
    "FailedMessage",
    "FailedMessageRetry",
    "Json",
    "MessageApp",
    "MessageRoute",
    "MessageTopic",
    "MessageTransport",
    "Resource",
]

RESOURCES: list[type[Resource[Any]]] = [
    MessageApp,
    MessageTransport,
    MessageRoute,
    FailedMessage,
    FailedMessageRetry,
    MessageTopic,
]
