"""`launcher init`."""

from pathlib import Path

from launcher.cli.arguments import Parser, command_parser

_FILES = {
    "conf/launcher.yaml": """\
# This project's defaults. Anything here can be overridden on the command line.
results_dir: runs

# To choose groups once and for all:
# defaults:
#   - override cluster: workstation
#   - override job: example
""",
    "conf/job/example.yaml": """\
# launcher job=example job.params.lr=3e-4
# A job is any program. Name yours with one of script, module or command:
# script: train.py
module: launcher.jobs.probe

params:                     # handed over as --lr 0.001 --epochs 3 --output_dir ...
  lr: 1.0e-3
  epochs: 3
  output_dir: ${run:dir}    # the run's own folder
pass_params: flags          # or config, hydra, set, overrides, none

# metrics:                  # read from the log
#   loss: 'loss[ =:]+([0-9.]+)'
# objective: {metric: loss, mode: min}

# max_runtime: 4h           # the job is told to save shortly before this
# checkpoints: {dir: checkpoints}
# resume_args: [--resume, "${run:resume_from}"]
# retries: {timeout: 2}
# Before a long run, `launcher rehearse job=example` proves that the job can be stopped and resumed.
""",
    "conf/cluster/workstation.yaml": """\
# launcher cluster=workstation job=example -m job.params.lr=1e-3,3e-4
executor: pool              # as many runs at once as there are GPUs, or else CPUs

# devices: [0, 1]           # default: every GPU that is found
# jobs_per_gpu: 2
# mounts:                   # /data/x in a job's params reaches it as /mnt/disk/data/x
#   - /mnt/disk/data:/data
# required_env_vars: [WANDB_API_KEY]
""",
}


def make_parser() -> Parser:
    return command_parser("init")


def main(argv: list[str]) -> int:
    make_parser().parse_args(argv)
    for name, content in _FILES.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(content)
            print(f"wrote {name}")
        except FileExistsError:
            print(f"kept  {name}, which exists")
    print("Once the job file names your own program, prove it with: launcher rehearse job=example")
    print("Try: launcher cluster=workstation job=example -m job.params.lr=1e-3,3e-4")
    return 0
