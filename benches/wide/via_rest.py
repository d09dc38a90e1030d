"""The REST API, over one connection that stays open."""

from __future__ import annotations

import json
import os
import re
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

from interface import FUNCTION, Filter, Interface, Job


def body(**options: object) -> dict[str, object]:
    return {"command": ["true"], "cwd": os.getcwd(), "stdout": "none", **options}


class Rest(Interface):
    def __init__(self) -> None:
        link = urlsplit(os.environ["WEB_LINK"])
        self.connection = HTTPConnection(link.netloc)
        token = link.fragment.removeprefix("token=")
        self.headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def close(self) -> None:
        self.connection.close()

    def send(self, method: str, path: str, content: object = None) -> tuple[str, str | None]:
        """The answer, and the path of the next page."""
        encoded = None if content is None else json.dumps(content).encode()
        self.connection.request(method, f"/v1/{path}", encoded, self.headers)
        response = self.connection.getresponse()
        text = response.read().decode()
        if response.status >= 300:
            raise SystemExit(f"{method} {path}: {text}")
        following = re.match("</v1/(.*)>", response.getheader("Link", ""))
        return text, following[1] if following else None

    def get(self, path: str) -> Any:
        return json.loads(self.send("GET", path)[0])

    def post(self, path: str, content: object) -> Any:
        return json.loads(self.send("POST", path, content)[0])

    def rows(self, path: str | None) -> list[Any]:
        rows = []
        while path:
            text, path = self.send("GET", path)
            rows += json.loads(text)
        return rows

    def wait(self, id: int) -> int:
        return int(self.get(f"jobs/{id}/wait?timeout=600")["id"])

    def submit(self, jobs: list[Job]) -> list[int]:
        return [self.post("jobs", body(**job.options()))["id"] for job in jobs]

    def bulk(self, jobs: list[Job]) -> list[int]:
        return list(self.post("bulk", {"jobs": [body(**job.options()) for job in jobs]})["ids"])

    def array(self, size: int) -> int:
        return self.wait(self.post("jobs", body(array=f"1-{size}"))["id"])

    def graph(self, steps: list[list[int]]) -> int:
        bodies = [body(name=f"step{step}", after=after) for step, after in enumerate(steps)]
        ids = self.post("flows", {"name": "graph", "steps": bodies})["ids"]
        self.wait(ids[-1])
        return int(ids[0])

    def calls(self, inputs: list[str]) -> list[str]:
        job = self.post("jobs", {"function": FUNCTION, "inputs": inputs, "cwd": os.getcwd()})
        return [row["text"].strip() for row in self.rows(f"jobs/{self.wait(job['id'])}/results")]

    def jobs(self, filter: Filter) -> list[str]:
        rows = self.rows(f"jobs?limit=1000&{urlencode(filter)}")
        return [
            str(it["id"]) if it["index"] is None else f"{it['id']}_{it['index']}" for it in rows
        ]

    def steps(self, id: int) -> list[str]:
        return [step["name"] for step in self.get(f"flows/{id}")["steps"]]

    def show(self, id: int) -> str:
        return str(self.get(f"jobs/{id}")["name"])

    def why(self, id: int) -> str:
        return str(self.get(f"jobs/{id}/why")["reason"]["text"])

    def peak_mem(self, id: int) -> float:
        return int(self.get(f"jobs/{id}")["attempts"][0]["peak_mem"])

    def control(self, verb: str, ids: list[int]) -> None:
        self.post(f"bulk/{verb}", {"ids": ids})

    def update(self, ids: list[int], minutes: int) -> None:
        self.send("PATCH", "bulk", {"ids": ids, "time": f"{minutes}m"})

    def logs(self, id: int) -> str:
        return self.send("GET", f"jobs/{id}/logs")[0]

    def events(self, count: int) -> list[int]:
        lines = self.send("GET", "events?after=0&follow=false")[0].splitlines()
        return [json.loads(line[5:])["sequence"] for line in lines if line.startswith("data:")]

    def usage(self, by: str) -> list[int]:
        return [row["attempts"] for row in self.get(f"usage?by={by}")]

    def names(self, subject: str) -> list[str]:
        return [row["name"] for row in self.rows(subject)]
