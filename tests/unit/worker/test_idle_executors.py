import threading

from tests.support.apps.simple import Order, create_queued_app, run_worker_thread
from tests.support.polling import wait_until


def test_idle_executors_receive_messages_that_arrive_while_handlers_run():
    app, started_numbers, is_released = create_queued_app(), [], threading.Event()
    app.handler(lambda order: (started_numbers.append(order.number), is_released.wait(60)), handles=Order)
    with run_worker_thread(app, concurrency=3):
        try:
            for number in range(3):
                app.dispatch(Order(number))
                wait_until(lambda: number in started_numbers, 20)  # noqa: B023
        finally:
            is_released.set()
    assert started_numbers == [0, 1, 2]
