#!/usr/bin/env bash
# Runs `layertap harvest` in parts, one for each task of the array, with a GPU each:
#
#     sbatch --array=0-15 harvest.sbatch prompts.txt -m MODEL -c layers.6.layer_output -o acts
#
# Submit it again to resume. To resume only some parts, say how many there are in all:
#
#     PARTS=16 sbatch --array=3,7 harvest.sbatch ...
#
# sbatch's own flags override these. For CPUs, give it --gres=none.
#SBATCH --job-name=harvest
#SBATCH --array=0-7
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@90
#SBATCH --output=harvest-%A_%a.log
#SBATCH --open-mode=append
set -euo pipefail

# A part that cannot finish one shard within the time limit would otherwise be requeued for ever.
MOST_RESTARTS=20

# Where Slurm does not bind a task to its cores, the server would take all of the node's.
export LAYERTAP_THREADS=${LAYERTAP_THREADS:-$SLURM_CPUS_PER_TASK}
# A node whose GPU does not work must fail, and not harvest slowly on its CPU.
[[ -z ${SLURM_JOB_GPUS:-} ]] || export LAYERTAP_DEVICE=${LAYERTAP_DEVICE:-cuda}

# Slurm sends USR1 shortly before the time limit. One task's SLURM_JOB_ID is also the array's, and
# would requeue every task.
requeue() {
    ((${SLURM_RESTART_COUNT:-0} >= MOST_RESTARTS)) ||
        scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
}

# In the background, because the shell runs no trap until a command in the foreground has ended.
layertap harvest --part "auto${PARTS:+/$PARTS}" "$@" &
# Slurm may lose track of a process that outlives this script.
trap 'kill $! || true; requeue; exit 1' USR1
wait $!
