from stampbus_operator.planning.retry_execution import is_finished, load_execution

FAILED_STATUS = {
    "phase": "Failed",
    "matched": 3,
    "processed": 2,
    "conditions": [{"status": "False", "message": "1 remains"}],
}


def build_retry(name="cleanup", year=2030, annotation=None, **fields):
    annotations = {} if annotation is None else {"stampbus.io/execution": annotation}
    metadata = {"name": name, "creationTimestamp": f"{year}-01-01T00:00:00Z", "annotations": annotations}
    return {"metadata": metadata, **fields}


def test_restored_running_action_keeps_cutoff():
    annotation = load_execution(build_retry()).model_dump_json()
    restored = load_execution(build_retry(year=2031, annotation=annotation))
    assert (restored.cutoff.year, restored.result) == (2030, None)


def test_result_in_status_alone_is_recorded_and_restored():
    assert not is_finished(build_retry(status=FAILED_STATUS))
    annotation = load_execution(build_retry(status=FAILED_STATUS)).model_dump_json()
    assert is_finished(build_retry(annotation=annotation, status=FAILED_STATUS))
    result = load_execution(build_retry(year=2031, annotation=annotation)).result
    assert (result.phase, result.processed, result.error) == ("Failed", 2, "1 remains")


def test_copy_with_another_name_is_new_action():
    annotation = load_execution(build_retry(status=FAILED_STATUS)).model_dump_json()
    copy = load_execution(build_retry("again", 2031, annotation))
    assert (copy.cutoff.year, copy.result) == (2031, None)


def test_invalid_record_fails_action():
    assert load_execution(build_retry(annotation="{")).result.phase == "Failed"
