"""Maturin's build, with XCE's programs added. By itself maturin packs a module or programs."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

PROFILE = os.environ.get("XCE_PROFILE", "release")
# Maturin puts what is in this folder into the wheel, and pip installs it beside `python`.
SCRIPTS = Path("xce._native.data/scripts")

get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    SCRIPTS.mkdir(parents=True, exist_ok=True)
    try:
        for program in build_programs():
            subprocess.run(["strip", "-o", SCRIPTS / program.name, program], check=True)
        settings = {"maturin.build-args": f"--profile {PROFILE}", **(config_settings or {})}
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(SCRIPTS.parent)


def build_programs() -> list[Path]:
    command = ["cargo", "build", "--locked", "--profile", PROFILE, "--package", "xce", "--bins"]
    command += ["--message-format", "json-render-diagnostics"]
    built = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    messages = map(json.loads, built.stdout.splitlines())
    return [Path(it["executable"]) for it in messages if it.get("executable")]
