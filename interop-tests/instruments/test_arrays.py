"""A scope that only measures, played from a transcript, and its trace as NumPy reads it."""

import os
import subprocess

import numpy as np
import pyarrow.parquet
from facility import succeed, verdict

CAPTURE = "x-cap.lab.capture.v1"
SCOPE = f"""
version = 1
name = "scope"
title = "Scope"
risk = "R0"
only_measures = true
text.timeout_ms = 60000

[[resource]]
name = "channel"
kind = "lab.scope"
property = [{{ name = "preview", type = "array", unit = "V", wire.query = "PREV?" }}]

[[resource.action]]
capability = "{CAPTURE}"
wire = {{ send = ["SINGLE"], ack = "OK" }}

[[resource.action.output]]
name = "trace"
type = "array"
unit = "V"
wire.query = "CURV?"
wire.reply = "{{value:block}}"
wire.binary = "int16"
wire.times = {{ query = "YMULT?" }}
"""


def test_a_large_trace_is_an_artifact_that_numpy_loads(facility, name, tmp_path, stack):
    codes = (np.arange(100_000) % 2000 - 1000).astype(">i2")
    block = "".join(f"\\x{byte:02x}" for byte in codes.tobytes())
    lines = [r"> PREV?\n", r"< 1.5,2.5\n", r"! SINGLE\n", r"< OK\n", r"> YMULT?\n", r"< 4E-3\n"]
    transcript = tmp_path / "scope.txt"
    transcript.write_text("\n".join([*lines, r"> CURV?\n", rf"< #6200000{block}\n"]))
    replay = [os.environ["LABFABRIC"], "profile", "replay", transcript]
    scope = stack.enter_context(subprocess.Popen(replay, stdout=subprocess.PIPE, text=True))
    stack.callback(scope.terminate)
    device = facility.add_profile(name, SCOPE, scope.stdout.readline().strip())

    assert device.read() == {"preview": [1.5, 2.5]}
    receipt = device.call(CAPTURE)
    assert verdict(receipt) == ("completed", None), receipt
    assert receipt["artifacts"][0]["media_type"] == 'application/x-npy; unit="V"'
    to = ["--out", tmp_path / "trace.npy", "-e", facility.url]
    digest = receipt["output"]["trace_ref"]
    succeed("artifact", device.id, digest, *to, "--token-file", facility.token_file)
    np.testing.assert_allclose(np.load(tmp_path / "trace.npy"), codes * 0.004)

    labelled = {"x-fabric": {"labels": {"run": name}}}
    device.rpc("mhs.resource.read", resource_id=device.resource, **labelled)
    to[1] = tmp_path / "run.parquet"
    succeed("data", "--label", f"run={name}", *to, "--token-file", facility.token_file)
    assert pyarrow.parquet.read_table(to[1])[f"b1/{name}.preview [V]"].to_pylist() == [[1.5, 2.5]]
    assert verdict(device.stop()) == ("completed", None)
