"""The web page in Chromium: the time from loading a view until its first rows are drawn."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from subprocess import PIPE, Popen
from urllib.parse import urlencode

from interface import Filter, Interface

SCRIPT = Path(__file__).absolute().with_name("page.mjs")


class Page(Interface):
    shows_all = False

    def __init__(self) -> None:
        command = ["node", str(SCRIPT), shutil.which("chromium") or "chromium"]
        self.browser = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        assert self.browser.stdout
        self.browser.stdout.readline()

    def close(self) -> None:
        self.browser.communicate()

    def texts(self, path: str, selector: str) -> list[str]:
        assert self.browser.stdin and self.browser.stdout
        print(json.dumps([path, selector]), file=self.browser.stdin, flush=True)
        return list(json.loads(self.browser.stdout.readline()))

    def jobs(self, filter: Filter) -> list[str]:
        if "elements" in filter:
            titles = self.texts(f"jobs/{filter['id']}", ".timeline [title]:is(.lane, .track)")
            return [title.split(",")[0] for title in titles]
        query = urlencode({"state": filter.get("state", ""), "search": filter.get("name", "")})
        return self.texts(f"jobs?{query}", ".rows .row > :nth-child(2)")

    def steps(self, id: int) -> list[str]:
        return self.texts(f"flows/{id}", ".lanes .lane > a")

    def show(self, id: int) -> str:
        return self.texts(f"jobs/{id}", ".toolbar h1")[0]

    def why(self, id: int) -> str:
        return self.texts(f"jobs/{id}", ".notice")[0]

    def cancel(self, name: str) -> None:
        raise NotImplementedError

    def logs(self, id: int) -> str:
        return self.texts(f"jobs/{id}", "[aria-label=Log] pre")[0]

    def usage(self, by: str) -> list[int]:
        cells = self.texts(f"usage?by={by}", "tbody td:nth-child(5)")
        return [int(cell.replace(",", "")) for cell in cells]

    def names(self, subject: str) -> list[str]:
        if subject == "hosts":
            return self.texts("hosts", ".card.host h2")
        return self.texts("", "[aria-label=Queues] tbody td:first-child a")
