"""pika with multi-message acks. Its blocking client can batch publishes only in a transaction."""

import pika
from pika.adapters.blocking_connection import BlockingChannel

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.libraries.bare import BATCH_SIZE, decode, encode
from benchmarks.workload import Order

_PERSISTENT = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)

connection = pika.BlockingConnection(pika.URLParameters(SCENARIO.dsn))
confirm_channel, transaction_channel = connection.channel(), connection.channel()
disconnect = connection.close


def connect() -> None:
    confirm_channel.queue_declare(SCENARIO.queue, durable=True, arguments={"x-queue-type": SCENARIO.broker})
    confirm_channel.confirm_delivery()
    transaction_channel.tx_select()


def send(order: Order, sender: BlockingChannel = confirm_channel) -> None:
    sender.basic_publish("", SCENARIO.queue, encode(order), _PERSISTENT)


def send_many(batch: list[Order]) -> None:
    for order in batch:
        send(order, transaction_channel)
    transaction_channel.tx_commit()


if __name__ == "__main__":
    channel = connection.channel()
    channel.basic_qos(prefetch_count=2 * BATCH_SIZE)
    for method, _, body in channel.consume(SCENARIO.queue):
        record_call(decode(body))
        if not channel.get_waiting_message_count():
            channel.basic_ack(method.delivery_tag, multiple=True)
