import os


class Clock:
    """A wall clock that is wrong for the commands that begin with `prefix`, through libfaketime."""

    def __init__(self, host, offset_s):
        self.file = host.folder / "clock"
        self.set(offset_s)
        self.prefix = (
            f"env LD_PRELOAD={os.environ['LIBFAKETIME']} FAKETIME_TIMESTAMP_FILE={self.file} "
            "FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1"
        )

    def set(self, offset_s):
        draft = self.file.with_suffix(".new")
        draft.write_text(f"{int(offset_s):+}\n")
        draft.replace(self.file)
