"""Checks batchrun on a GPU machine, in a series of stages. A stage that fails does not stop the later ones.

The stages check the installed packages, run `batchrun doctor`, run the GPU benchmark on several models, run an encoder
and the GPU tests, and kill and resume a job.
"""

# Import only the standard library, so that a broken package fails individual stages instead of crashing this script.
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
_MIN_STAGE_SECONDS = 45  # A stage is not started with less time left, since it would only manage to load its model.


class Stage(NamedTuple):
    """Describes one stage of the trial, which runs in its own process."""

    # A Python module and its arguments. The module must accept --tiny, --data and --save (the file for its metrics).
    command: list[str]
    seconds: float  # The time limit, which does not apply with --rehearse.
    # Whether the stage may import the optional packages that scripts/gpu-trial unpacks into the folder $TRIAL_EXTRAS.
    extra_packages: bool = False


_FIRST_FIGURES = ["--workloads", "answers", "fanout", "--no-peer"]
# A few layers have the same rate per layer as all of them, and take less time to write and less memory.
_FEW_LAYERS = ["--layers", "6"]
# The most useful figures come first, since a first call may be the only one.
STAGES = {
    "environment": Stage(["benchmarks.trial.checks", "environment"], seconds=45),
    "doctor": Stage(["benchmarks.trial.checks", "doctor"], seconds=120),
    "dense": Stage(["benchmarks.gpu", "qwen3-8b", *_FIRST_FIGURES], seconds=240),
    "fp8": Stage(["benchmarks.gpu", "qwen3-8b", "--quantised", "fp8", *_FEW_LAYERS, *_FIRST_FIGURES], seconds=150),
    "4-bit": Stage(["benchmarks.gpu", "qwen3-8b", "--quantised", "4-bit", *_FEW_LAYERS, *_FIRST_FIGURES], seconds=150),
    "experts": Stage(["benchmarks.gpu", "qwen3-30b-a3b", *_FEW_LAYERS, *_FIRST_FIGURES], seconds=150),
    "encoders": Stage(["benchmarks.trial.checks", "encoders"], seconds=120),
    "tests": Stage(["benchmarks.trial.checks", "tests"], seconds=240),
    "resume": Stage(["benchmarks.trial.checks", "resume"], seconds=150),
    "decoding": Stage(["benchmarks.gpu", "qwen3-8b", "--workloads", "greedy", "sampled"], seconds=300),
    "qwen3-0.6b": Stage(["benchmarks.gpu", "qwen3-0.6b"], seconds=300),
    "qwen3.5-hybrid": Stage(["benchmarks.gpu", "qwen3.5-hybrid"], seconds=300),
    # This repeats one workload of the hybrid model with fla-core (flash linear attention), an optional package.
    "qwen3.5-fla": Stage(
        ["benchmarks.gpu", "qwen3.5-hybrid", "--workloads", "fanout", "--no-peer"], seconds=240, extra_packages=True
    ),
}


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-trial", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"all by default: {', '.join(STAGES)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-trial"), help="for figures.json and trial.log")
    parser.add_argument("--minutes", type=float, default=9.5, help="stages that no longer fit are left for later")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models and no time limit")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="real workloads, in place of the generated ones")
    options = parser.parse_args(arguments)
    for name in options.stages:
        if name not in STAGES:
            parser.error(f"there is no stage {name}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    deadline = time.monotonic() + 60 * options.minutes
    stage_names = options.stages or list(STAGES)
    options.out.mkdir(parents=True, exist_ok=True)
    log_file = options.out / "trial.log"
    results_file = options.out / "figures.json"
    # A trial may need several runs of this script, so keep the earlier results of the stages that are not run now.
    results = json.loads(results_file.read_text()) if results_file.exists() else {}

    with log_file.open("a", buffering=1) as log:
        for name in stage_names:
            seconds_left = deadline - time.monotonic()
            if options.rehearse or seconds_left >= _MIN_STAGE_SECONDS:
                print(f"\n===== {name} =====", file=log)
                results[name] = run_stage(STAGES[name], options, seconds_left, log)
            else:
                results[name] = {"outcome": "not started", "seconds": 0}
            results_file.write_text(json.dumps(results, indent=1))
            print(f"{name}: {results[name]['outcome']} ({results[name]['seconds']:.0f} s)", flush=True)

    not_passed = [name for name in stage_names if results[name]["outcome"] != "passed"]
    if not_passed:
        print(f"{log_file} has all output. To try these again: scripts/gpu-trial {' '.join(not_passed)}")
        return 1
    return 0


def run_stage(stage: Stage, options: argparse.Namespace, seconds_left: float, log: IO[str]) -> dict[str, Any]:
    """Run the stage, and return its outcome, its time, and the metrics that it saved, even if it was killed."""
    timeout_s = None if options.rehearse else min(stage.seconds, seconds_left)
    with tempfile.TemporaryDirectory() as scratch:
        metrics_file = Path(scratch, "figures.json")
        command = [sys.executable, "-m", *stage.command, "--save", str(metrics_file)]
        if options.rehearse:
            command.append("--tiny")
        if options.data:
            command += ["--data", str(options.data.resolve())]

        started = time.monotonic()
        environment = _stage_environment(stage, scratch)
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        outcome = _wait_for_outcome(process, timeout_s)
        metrics = json.loads(metrics_file.read_text()) if metrics_file.exists() else None
    return {"outcome": outcome, "seconds": time.monotonic() - started, "figures": metrics}


def _stage_environment(stage: Stage, scratch: str) -> dict[str, str]:
    import_paths = [str(ROOT), os.environ.get("PYTHONPATH")]
    if stage.extra_packages:
        import_paths.append(os.environ.get("TRIAL_EXTRAS"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(path for path in import_paths if path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "TMPDIR": scratch,  # `run_stage` deletes this folder, so even a killed stage leaves no model files behind.
        "HF_HUB_OFFLINE": "1",
        "BATCHRUN_DEBUG": "1",
    }


def _wait_for_outcome(process: subprocess.Popen, timeout_s: float | None) -> str:
    """Wait for a stage and return its outcome. Kill its whole process group, to free the GPU for the next stage."""
    try:
        status = process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return "passed" if status == 0 else f"failed with status {status}"


if __name__ == "__main__":
    sys.exit(main())
