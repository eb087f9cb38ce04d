import time


def wait_until(condition, timeout=30, *, interval=0.02, description=None, error=AssertionError):
    """Poll `condition` and return its first truthy value. Raise `error` after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise error(f"timed out after {timeout} s waiting for {description or condition}")
        time.sleep(interval)
    return value
