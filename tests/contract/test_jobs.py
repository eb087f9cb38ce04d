"""A job and a group from submission to result, behind PgBouncer and on Redis Cluster too."""

from contextlib import closing

import pytest

from stampbus import ChainStamp
from tests.support.apps.calculations import Area, Calculator, Finished, Square
from tests.support.apps.simple import create_queued_app, run_worker_thread
from tests.support.polling import wait_until


@pytest.mark.parametrize("server_fixture", ["pgbouncer_server", "redis_cluster"])
def test_job_and_group_complete(request, server_fixture, queue_name):
    dsn = request.getfixturevalue(server_fixture).dsn
    with closing(create_queued_app(dsn, options={"queue_name": queue_name})) as app:
        calculator = Calculator(app)
        with run_worker_thread(app):
            assert app.submit_job(Square(2), ChainStamp(Square(3)), result_type=Area).get_result() == Area(9)
            app.submit_group(map(Square, range(3)), on_complete=Finished())
            assert wait_until(lambda: calculator.results) == [[0, 1, 4]]
