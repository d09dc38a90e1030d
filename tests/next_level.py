"""Builds the XCE of the next level, to which `cluster/upgrade.rs` upgrades a running cluster.

That build has one more job option, `--link-speed`, and one more host field, `link_speed`. The
edits below are all that such a feature takes, so they are also the example of how to add one.

    python3 tests/next_level.py FOLDER      # the programs land in FOLDER/quick
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class Source:
    """The tree's files, in memory."""

    def __init__(self):
        members = re.search(r"members = \[(.*?)\]", (ROOT / "Cargo.toml").read_text(), re.DOTALL)
        folders = re.findall(r'"(.+?)"', members[1]) + ["bin", "conf", "tests/runner"]
        paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
        paths += [ROOT / "Cargo.toml", ROOT / "Cargo.lock"]
        self.files = {str(p.relative_to(ROOT)): p.read_bytes() for p in paths if p.is_file()}

    def replace(self, path, pattern, replacement):
        text, count = re.subn(
            pattern, replacement, self.files[path].decode(), count=1, flags=re.DOTALL
        )
        assert count == 1, f"{path} no longer matches {pattern}"
        self.files[path] = text.encode()

    def add_after(self, path, anchor, code):
        self.replace(path, re.escape(anchor), lambda found: f"{found[0]}\n{code}")

    def add_last(self, path, opening, code):
        """Adds a last field or variant to a type."""
        pattern = re.escape(opening) + r".*?\n(?=}\n)"
        self.replace(path, pattern, lambda found: f"{found[0]}{code}\n")

    def write_to(self, folder):
        """Files that have not changed keep their times, so that cargo does not build them again."""
        for path in folder.rglob("*.rs"):
            if str(path.relative_to(folder)) not in self.files:
                path.unlink()
        for name, contents in self.files.items():
            path = folder / name
            if not path.exists() or path.read_bytes() != contents:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)


def add_job_option(source):
    options, parse = "model/src/job/options.rs", "model/src/job/parse.rs"
    source.add_last(options, "pub enum JobOption {", "LinkSpeed(u32),")
    source.add_after(options, "    getters! {", "link_speed: LinkSpeed -> =u32;")
    source.add_after(
        parse,
        "pub const OPTIONS: &[OptionSyntax] = &[",
        'option("link-speed", "N", "The slowest link that the host may have, in Gbit/s",'
        "|v| number(v).map(JobOption::LinkSpeed)),",
    )
    source.add_after(
        "model/src/job/spelling.rs",
        "Some(match self {",
        'Self::LinkSpeed(speed) => ("link-speed", shown(speed)),',
    )

    shape, matching = "model/src/shape.rs", "model/src/allocations/matching.rs"
    source.add_last(shape, "pub struct Shape {", "pub link_speed: u32,")
    source.add_after(shape, "user: user.into(),", "link_speed: options.link_speed().unwrap_or(0),")
    source.add_last(matching, "pub enum Mismatch<'a> {", "LinkSpeed,")
    source.add_after(
        matching,
        "match (self, &shape.task_type) {",
        '(Self::LinkSpeed, _) => ("no_fast_link", "needs a faster link".into(), None),',
    )
    source.add_after(matching, "match self {", 'Self::LinkSpeed => "have slower links".into(),')
    source.add_after(
        matching,
        "return Err(Mismatch::Level);\n        }",
        "if shape.link_speed > offer.link_speed { return Err(Mismatch::LinkSpeed); }",
    )


def add_host_field(source):
    settings, view = "model/src/worker_settings.rs", "model/src/json/cluster.rs"
    source.add_last("model/src/host.rs", "pub struct Offer {", "pub link_speed: u32,")
    source.add_last(settings, "pub struct WorkerSettings {", "pub link_speed: u32,")
    source.add_after(settings, "labels: labels.collect(),", "link_speed: self.link_speed,")
    source.add_last(view, "pub struct HostView<'a> {", "link_speed: u32,")
    source.add_after(view, "        HostView {", "link_speed: offer.link_speed,")


def raise_level(source):
    """Does what a developer does with an editor and `make fixtures`."""
    path, schema = "protocol/src/codec/level.rs", "protocol/schema.txt"
    level = int(re.search(rb"pub const LEVEL: u16 = (\d+)", source.files[path])[1]) + 1
    source.replace(path, r"pub const LEVEL: u16 = \d+", f"pub const LEVEL: u16 = {level}")
    lines = [line.split() for line in source.files[schema].decode().splitlines()]
    for owner, name in [
        ("JobOption", "LinkSpeed"),
        ("Shape", "link_speed"),
        ("Offer", "link_speed"),
    ]:
        tag = 1 + max(int(line[2]) for line in lines if line[1] == owner)
        source.files[schema] += f"{level} {owner} {tag} {name} u32\n".encode()


def main():
    folder, source = Path(sys.argv[1]).resolve(), Source()
    add_job_option(source)
    add_host_field(source)
    raise_level(source)
    # The copy has no tests, benchmarks or examples, so its manifest must not name any.
    source.replace("Cargo.toml", r"\[\[test\]\].*?(?=\[dependencies\])", "")
    source.write_to(folder / "source")
    build = "cargo build --locked --profile quick --bin xced --bin xce-worker --bin xcectl"
    subprocess.run([*build.split(), "--target-dir", folder], cwd=folder / "source", check=True)


if __name__ == "__main__":
    main()
