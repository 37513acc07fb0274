"""Runs lewis, with one of its faults mended.

lewis 1.4.0 forgets an interface's `handler` when its newest connection closes, and its server
ends with an AttributeError if an older connection closes after that. A default prevents this.
"""

from lewis.adapters.stream import StreamInterface
from lewis.scripts.run import run_simulation

if __name__ == "__main__":
    StreamInterface.handler = None
    run_simulation()
