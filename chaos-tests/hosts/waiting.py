import time


def eventually(probe, within_s=120):
    """The probe's first result that is true."""
    deadline = time.monotonic() + within_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"not within {within_s} s"
        time.sleep(0.1)
    return result
