"""Runs doctor, the GPU tests, a kill and resume, and the benchmark. Every stage is tried, whatever became of others."""

# Only the standard library, so that a broken package fails stages and not the trial.
import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

ROOT = Path(__file__).parents[2]
_LEAST_SECONDS = 45  # A stage with less would only load its model.


class Stage(NamedTuple):
    command: list[str]  # A module and its arguments. It writes its figures to the file after --save.
    seconds: float  # Its limit on a GPU.
    extra_packages: bool = False


STAGES = {
    "environment": Stage(["benchmarks.trial.checks", "environment"], 45),
    "doctor": Stage(["benchmarks.trial.checks", "doctor"], 150),
    "tests": Stage(["benchmarks.trial.checks", "tests"], 240),
    "resume": Stage(["benchmarks.trial.checks", "resume"], 150),
    "qwen3-0.6b": Stage(["benchmarks.gpu", "qwen3-0.6b"], 300),
    "qwen3-8b": Stage(["benchmarks.gpu", "qwen3-8b"], 540),
    "qwen3.5-hybrid": Stage(["benchmarks.gpu", "qwen3.5-hybrid"], 300),
    "qwen3.5-fla": Stage(["benchmarks.gpu", "qwen3.5-hybrid", "--workloads", "fanout", "--no-peer"], 240, True),
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-trial", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"all by default: {', '.join(STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-trial"), help="for figures.json and trial.log")
    parser.add_argument("--minutes", type=float, default=9.5, help="stages that no longer fit are left for later")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models and no time limit")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}")
    given.out.mkdir(parents=True, exist_ok=True)
    deadline, saved, names = (
        time.monotonic() + 60 * given.minutes,
        given.out / "figures.json",
        given.stages or [*STAGES],
    )
    figures = json.loads(saved.read_text()) if saved.exists() else {}
    with (given.out / "trial.log").open("a", buffering=1) as log:
        for name in names:
            left = deadline - time.monotonic()
            if given.rehearse or left >= _LEAST_SECONDS:
                print(f"\n===== {name} =====", file=log)
                limit = None if given.rehearse else min(STAGES[name].seconds, left)
                figures[name] = run(STAGES[name], limit, given.rehearse, log)
            else:
                figures[name] = {"outcome": "not started", "seconds": 0}
            saved.write_text(json.dumps(figures, indent=1))
            print(f"{name}: {figures[name]['outcome']} ({figures[name]['seconds']:.0f} s)", flush=True)
    if again := [name for name in names if figures[name]["outcome"] != "passed"]:
        print(f"{given.out / 'trial.log'} has all output. To try these again: scripts/gpu-trial {' '.join(again)}")
    return 1 if again else 0


def run(stage: Stage, limit: float | None, is_rehearsal: bool, log: IO[str]) -> dict[str, Any]:
    paths = [str(ROOT), os.environ.get("PYTHONPATH"), os.environ.get("TRIAL_EXTRAS") if stage.extra_packages else None]
    with tempfile.TemporaryDirectory() as scratch:  # The stage's too, so that one which is killed leaves no model.
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1", "TMPDIR": scratch}
        environment |= {"HF_HUB_OFFLINE": "1", "BATCHRUN_DEBUG": "1", "PYTHONFAULTHANDLER": "1"}
        saved, started = Path(scratch, "figures.json"), time.monotonic()
        command = [sys.executable, "-m", *stage.command, "--save", str(saved), *["--tiny"] * is_rehearsal]
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "passed" if process.wait(limit) == 0 else f"failed with status {process.returncode}"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Nothing may keep the card from the next stage.
            process.wait()
        found = json.loads(saved.read_text()) if saved.exists() else None
    return {"outcome": outcome, "seconds": time.monotonic() - started, "figures": found}


if __name__ == "__main__":
    sys.exit(main())
