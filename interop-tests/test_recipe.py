"""The overnight recipe, shortened, on lewis's bath and a pump of another bench."""

import csv
import json
import os
import subprocess
from pathlib import Path

from test_julabo import Bath, eventually

RECIPE = Path(__file__).parents[1] / "examples/experiment/overnight.toml"


def test_the_overnight_recipe_heats_waits_doses_and_tidies_up(start, tmp_path):
    bath, binary = Bath(start), os.environ["LABFABRIC"]
    options = ["--dir", tmp_path / "lab", "--port=0", "--controls=1", "--benches=2", "--json"]
    said = start("up", binary, "up", *options, "--attach", f"julabo=tcp://127.0.0.1:{bath.port}")
    eventually(lambda: "mhs_ready" in said.read_text())
    layout = json.loads((tmp_path / "lab/facility.json").read_text())
    environment = os.environ | {
        "MHS_ENDPOINTS": layout["controls"][0]["url"],
        "MHS_TOKEN_FILE": layout["token_files"]["agent"],
    }

    def run(*words, code=0):
        done = subprocess.run(
            [binary, *words],
            check=False,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr if code else done.stdout

    # Hardware and simulation mix only if the plan says which is which, and says it truly.
    unnamed, wrong = tmp_path / "unnamed.toml", tmp_path / "wrong.toml"
    unnamed.write_text(RECIPE.read_text().replace('simulated = ["b2/pump"]', ""))
    wrong.write_text(RECIPE.read_text().replace('["b2/pump"]', '["b2/pump", "b1/julabo"]'))
    assert "simulated = [" in run("plan", "run", unnamed, code=1)
    assert "MODE_MISMATCH" in run("plan", "run", wrong, code=1)
    assert bath.setpoints_received() == []

    # lewis starts at 24 Cel, and heats by 5 K a minute.
    inputs = ["target=24.6", "band=0.2", "stable_ms=4000", "total=15", "pause_ms=100"]
    plan = json.loads(run("plan", "run", RECIPE, *inputs, "--json"))
    assert plan["state"] == "completed"
    # The bath entered its band at 24.4, and had long arrived when the wait ended.
    assert plan["results"]["stable"]["temperature"] == 24.6
    assert plan["results"]["after"]["doses"] == 3
    assert (bath.setpoints_received(), bath.ask("IN_MODE_05")) == ([24.6, 20], "0")

    run("data", "--plan", plan["plan_id"], "--out", tmp_path / "night.csv")
    with (tmp_path / "night.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    passes = [(row["feed"], float(row["bath.temperature [Cel]"])) for row in rows]
    assert passes == [("1", 24.6), ("2", 24.6), ("3", 24.6)]
