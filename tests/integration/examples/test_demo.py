from tests.integration.examples.programs import EXAMPLES, ProcessRunner


def test_demo_logs_every_step_in_order(tmp_path):
    output = ProcessRunner(tmp_path).run(EXAMPLES / "demo.py")
    expected_lines = [
        "Closed order 1",
        "Retrying in",
        "Closed order 2",
        "Kept as failure",
        "Closed order 3",
        "stampbus stats",
    ]
    assert sorted(expected_lines, key=output.index) == expected_lines
