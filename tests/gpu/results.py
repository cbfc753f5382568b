"""The GPU check's results, written as each test ends, so that a run that is cut short has them."""


def results_folder(config):
    folder = config.rootpath / "build" / "gpu-check"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class ResultWriter:
    """A pytest plugin that appends to tests.log, failures.log and speed.log."""

    def __init__(self, config):
        self._folder = results_folder(config)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._append("tests.log", f"{report.outcome} {report.duration:.1f}s {report.nodeid}")
        if report.failed:
            self._append("failures.log", f"=== {report.nodeid}\n{report.longreprtext}")
        for name, line in report.user_properties if report.when == "call" else ():
            if name == "speed":
                self._append("speed.log", line)

    def _append(self, name, text):
        with (self._folder / name).open("a") as file:
            print(text, file=file)
