"""A user's stage that stops halfway, so that a test can act while a run is at a known point."""

import time

from helpers import write, write_files

STAGE = """
    import os, pathlib, time

    def double(data, gate: str):
        from factors import TWO  # only a worker that was sent this file can import it

        if data.time.dt.day[0] == 5 and not os.path.exists(f"{gate}/open"):
            pathlib.Path(gate, str(os.getpid())).touch()
            for _ in range(2400):
                if not os.path.exists(f"{gate}/open"):
                    time.sleep(0.1)
        return data * TWO
"""


def wait_until(condition):
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    raise TimeoutError


class Gate:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def wait(self):
        """The id of the process that has reached the third of four partitions."""
        return int(wait_until(lambda: list(self.folder.iterdir()))[0].name)

    def open(self):
        (self.folder / "open").touch()


def gated_catalog(folder):
    gate = Gate(folder / "gate")
    write_files(folder, 4)
    write(folder / "code" / "mine.py", STAGE)
    write(folder / "code" / "factors.py", "TWO = 2")
    text = f"""
        stages:
          raw: {{use: fetch, url: air_*.nc, partition_rows: 8}}
          doubled: {{use: "code/mine.py:double", input: raw, gate: {gate.folder}}}
    """
    return write(folder / "c.yaml", text), gate
