"""The part of a batch script that decides whether a job that has ended is requeued."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ...pipelines.runtime.errors import Stopped
from ...pipelines.runtime.requeueing import NOTES_VARIABLE, OUTAGE, PROGRESS, RESUMES_VARIABLE
from ...pipelines.runtime.run_files import LOCK

MOST_OUTAGES = 20  # in a row. Storage may be gone for good, and each start holds its nodes for minutes

# The count of outages lives in the job's comment, since no file system is certain to be there.
FUNCTIONS = f"""\
saved() {{ [[ $svface_folder ]] && ls "$svface_folder"/{{checkpoints,parts}} 2>/dev/null; }}

# One member of an array has the array's own id, which would stand for all of them.
svface_job() {{
    [[ $SLURM_ARRAY_JOB_ID ]] && echo "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID" || echo "$SLURM_JOB_ID"
}}

# An unmounted volume looks like a missing file or an empty folder.
input_is_away() {{
    for path in "${{svface_inputs[@]}}"; do
        [[ $(find -H "$path" -maxdepth 0 ! -type l ! -empty 2>/dev/null) ]] && continue
        echo "$path: was there when the job was submitted, and is not now." >&2
        return 0
    done
    return 1
}}

requeue() {{
    local comment outages=0 mark=" svface-outages="
    comment=" $(squeue -h -j "$(svface_job)" -o %k)"
    [[ $comment =~ $mark([0-9]+)$ ]] && outages=${{BASH_REMATCH[1]}}
    comment=${{comment%"$mark"*}}
    comment=${{comment#" (null)"}}
    if [[ $1 == {OUTAGE} ]]; then
        comment+=$mark$((outages + 1))
        if ((outages >= {MOST_OUTAGES})) ||
            ! scontrol update JobId="$(svface_job)" Comment="${{comment# }}"; then
            echo "The storage is still away, so the job is not requeued. Submit it again later." >&2
            return
        fi
    elif ((outages)); then
        scontrol update JobId="$(svface_job)" Comment="${{comment# }}"
    fi
    scontrol requeue "$(svface_job)"
}}

# {Stopped.exit_code} means stopped and saved. A job that SLURM has cancelled or requeued is not RUNNING.
finish() {{
    local status=$1 notes=${NOTES_VARIABLE} reason=
    if ((status == {Stopped.exit_code})) && [[ -e $notes/{PROGRESS} || $(saved) != "$saved_before" ]]; then
        reason={PROGRESS}
    elif ((status == {Stopped.exit_code})) && [[ -e $notes/{OUTAGE} ]]; then
        reason={OUTAGE}
    elif ((status && SLURM_RESTART_COUNT)) && input_is_away; then
        reason={OUTAGE}
    fi
    [[ $notes ]] && rm -f "$notes"/{{{PROGRESS},{OUTAGE}}} && rmdir "$notes"
    if ((status)) && [[ $(squeue -h -j "$(svface_job)" -o %T) == RUNNING ]]; then
        if [[ $reason ]]; then
            requeue $reason
        elif ((status == {Stopped.exit_code})); then
            echo "Nothing was saved, so the job is not requeued. It may need more --time." >&2
        fi
    fi
    exit "$status"
}}
"""


def variables(folder: Path | None, inputs: Sequence[Path]) -> list[str]:
    """Return the lines that describe a job that resumes in `folder` and reads `inputs`."""
    return [
        f"svface_folder={shlex.quote(str(folder or ''))}",
        f"svface_has_begun={bool(folder and os.path.lexists(folder / LOCK)):d}",
        f"svface_inputs=({shlex.join(map(str, inputs))})",
    ]


def preamble() -> list[str]:
    """Return the lines that define `finish STATUS`."""
    return [f"export {NOTES_VARIABLE}=$(mktemp -d)", "", FUNCTIONS]


def start(resumes: bool) -> list[str]:
    """Return the lines that mark the folder at the first start, so that later ones may insist on it."""
    lines = ["saved_before=$(saved)"]
    if resumes:
        lines += [
            f"export {RESUMES_VARIABLE}=$((svface_has_begun || SLURM_RESTART_COUNT))",
            f"if ((!{RESUMES_VARIABLE})); then",
            '    mkdir -p "$svface_folder" && touch "$svface_folder/slurm-$SLURM_JOB_ID.begun"',
            "fi",
        ]
    return lines
