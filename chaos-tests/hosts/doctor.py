import json

EXIT_CODES = {"ok": 0, "problem": 1, "warning": 5}


class Report:
    def __init__(self, finished):
        assert finished.stdout, finished.stderr
        report = json.loads(finished.stdout)
        assert finished.returncode == EXIT_CODES[report["level"]]
        self.findings = report["findings"]

    def says(self, level, check, text):
        alike = [it for it in self.findings if (it["level"], it["check"]) == (level, check)]
        said = [f"{it['message']} {it['remedy']}" for it in alike]
        assert any(text in it for it in said), json.dumps(self.findings, indent=1)


def doctor(host, options, prefix=""):
    return Report(host.attempt(f"{prefix} labfabric doctor {options} --json"))
