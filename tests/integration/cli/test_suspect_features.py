"""Features of the bus work in the child process that runs a message after a crash."""

import pytest

from stampbus import JobFailedError
from tests.support.polling import wait_until
from tests.support.processes import CONSUME, read_integers, replace_in_config, write_app

TIMEOUT_SECONDS = 60

APP = """
    @dataclass
    class Import:
        number: int
        content: str

    from collections.abc import Iterator

    @dataclass
    class Pool:
        pid: int

    @app.register_provider
    def open_pool() -> Iterator[Pool]:
        yield Pool(os.getpid())
        record("closed", os.getpid())

    @app.handler
    def handle_import(message: Import, pool: Pool):
        record("runs", f"{message.number}:{len(message.content)}")
        record("pids", pool.pid)
        run_count = len(open("runs").readlines())
        if run_count <= 2:
            os.kill(os.getpid(), signal.SIGKILL)

    @app.register_listener
    def dispatch_messages(event: WorkerStartedEvent):
        if is_first_process:
            app.dispatch_many([Import(1, "x" * 5000), Import(2, "")], OrderingKeyStamp("catalog"))
"""


def test_dependencies_key_order_and_claimed_body_survive_death_of_worker_and_of_child(project):
    write_app(project, APP)
    settings = "options: {redeliver_timeout: 1}, claim_check: {url: 'file://bodies', threshold: 1K}"
    replace_in_config(project, "retry_strategy", f"{settings}, retry_strategy")
    project.run(*CONSUME, "--processes=1", "--limit=4")

    first_worker, second_worker, first_child, second_child = read_integers(project, "starts")
    assert project.read_lines("runs") == ["1:5000"] * 3 + ["2:0"]
    assert read_integers(project, "pids") == [first_worker, first_child, second_child, second_worker]
    assert read_integers(project, "closed") == [second_child, second_worker]
    assert not [path for path in (project.directory / "bodies").rglob("*") if path.is_file()]


JOB_APP = """
    @app.handler
    def handle(message: Order) -> int:
        record(f"runs_{message.number}", os.getpid())
        if is_first_process or message.number == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    @app.register_listener
    def submit_jobs(event: WorkerStartedEvent):
        if is_first_process:
            record("jobs", app.submit_job(Order(1), ChainStamp(Order(2))).id)
            record("jobs", app.submit_job(Order(3), DelayStamp(1000)).id)
"""


def test_child_continues_chain_of_job_and_its_death_fails_job(project):
    write_app(project, JOB_APP)
    replace_in_config(
        project, "retry_strategy: {max_retries: 1", "options: {redeliver_timeout: 1}, retry_strategy: {max_retries: 0"
    )
    with project.start(*CONSUME, "--processes=1"):
        wait_until(lambda: len(project.read_lines("jobs")) == 2, TIMEOUT_SECONDS)
        successful_job, poison_job = (project.app.get_job(job_id) for job_id in project.read_lines("jobs"))
        result = successful_job.get_result(timeout=TIMEOUT_SECONDS)
        assert result in read_integers(project, "runs_2")  # A job with a chain has the result of its last step.
        assert read_integers(project, "runs_1")[1] in read_integers(project, "starts")[2:]
        with pytest.raises(JobFailedError, match="child process"):
            poison_job.get_result(timeout=TIMEOUT_SECONDS)
