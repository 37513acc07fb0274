"""A sweep of 300 points on two benches of `labfabric up`, to a DataFrame and a plot.

    pip install pandas matplotlib
    labfabric run --token-file lab/agent.token examples/sweep/sweep.py

The cluster runs the plan, so the sweep goes on even if this script or the leader dies.
"""

from pathlib import Path

import labfabric

TEMPERATURE = "measure.temperature [Cel]"


def main() -> None:
    with labfabric.connect() as lab, lab.session("b1/register", "b2/thermo") as session:
        plan = session.submit(Path(__file__).with_name("sweep.toml"))
        plan.wait()
        table = plan.data()

    print(table[["level", TEMPERATURE, "quality", "ended_at"]])
    axes = table.plot(x="level", y=TEMPERATURE, style=".", ylabel=TEMPERATURE, legend=False)
    axes.figure.savefig("sweep.png")
    print(f"The plan {plan.id} gave {len(table)} points, which sweep.png shows.")


if __name__ == "__main__":
    main()
