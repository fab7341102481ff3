#!/usr/bin/env bash
# A chain of Slurm jobs that keeps one engine of llmflow-gateway up. Each job submits its successor.
# The arguments are those of `llmflow-vllm serve`, and docs/operate/slurm.md has an example.
#
# To end a chain without cutting a request:  scancel --name=NAME --state=PENDING
#                                            scancel --name=NAME --state=RUNNING --batch --signal=USR1
# To end it at once:                         scancel --name=NAME
#
# A successor inherits the job's name, partition, account, QOS, reservation and time limit.
# Write any other option here.
#SBATCH --job-name=vllm
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=2-00:00:00
#SBATCH --no-requeue
set -euo pipefail
load=${LOAD_SECONDS:-1200}  # for the successor to get a node and load the model
drain=${DRAIN_SECONDS:-600} # for the longest request to finish
pause=${RETRY_SECONDS:-60}  # after a failed start, and twice as long after each further one
max_failed_starts=6         # in a row, after which the chain ends
max_tries=5                 # of a Slurm command, `pause` seconds apart

# `vllm.sbatch MODEL KEY_FILE [vLLM's flags]` runs one job for an upstream block with preemption_slots = 256.
if [[ ${1:?the arguments of llmflow-vllm serve} != --* ]]; then
  VLLM_API_KEY=$(<"${2:?the file that holds the API key}")
  export VLLM_API_KEY=${VLLM_API_KEY:?the key file is empty}
  exec vllm serve "$1" --host 0.0.0.0 --port 8000 --tensor-parallel-size "${SLURM_GPUS_ON_NODE:-1}" \
    --scheduling-policy priority --enable-prompt-tokens-details \
    --no-scheduler-reserve-full-isl --long-prefill-token-threshold 1024 --max-num-seqs 256 "${@:3}"
fi

# A busy or restarting controller fails commands for a while, which must not end the chain.
retry() {
  local try
  for ((try = 1; try < max_tries; try++)); do
    "$@" && return 0 # In a trap, a bare `return` would give the status from before the trap.
    sleep "$pause"
  done
  "$@"
}

facts=$(SLURM_TIME_FORMAT=%s retry squeue --noheader --jobs="$SLURM_JOB_ID" --format='%S %e %l %k') || {
  echo "Slurm does not answer, so no engine is started, and the chain ends with this job" >&2
  exit 1
}
read -r start end limit comment <<<"$facts"
failed_starts=0
[[ ! $comment =~ ^failed_starts=([0-9]+)$ ]] || failed_starts=${BASH_REMATCH[1]}
# With a shorter limit, each job would start its successor before it is up itself, and jobs would pile up.
if [[ $limit != [0-9]* ]] || ((end - start < 2 * load + drain)); then
  echo "the job needs a time limit of at least 2 x LOAD_SECONDS + DRAIN_SECONDS, $((2 * load + drain)) s" >&2
  exit 78
fi

# Prints the successor's id. A failed `sbatch` may still have submitted the job, so look for that job first.
submit_successor() {
  local id dependency name pending
  pending=$(squeue --noheader --user="$UID" --states=PENDING --format='%i %E %j') || return
  while read -r id dependency name; do
    if [[ ${dependency%%(*} == "afterany:$SLURM_JOB_ID" && $name == "$SLURM_JOB_NAME" ]]; then
      echo "$id"
      return
    fi
  done <<<"$pending"
  # The dependency makes the successor start at once if this job fails or is killed.
  sbatch --parsable --dependency="afterany:$SLURM_JOB_ID" --job-name="$SLURM_JOB_NAME" --time="$limit" \
    --partition="$SLURM_JOB_PARTITION" ${SLURM_JOB_ACCOUNT:+--account="$SLURM_JOB_ACCOUNT"} \
    ${SLURM_JOB_QOS:+--qos="$SLURM_JOB_QOS"} ${SLURM_JOB_RESERVATION:+--reservation="$SLURM_JOB_RESERVATION"} \
    "$0" "$@"
}

trap 'ending=yes' USR1
ending=
next=$(retry submit_successor "$@") ||
  echo "no successor could be submitted, so the chain ends with this job" >&2
next=${next%%;*}
# Runs a command on the pending successor. Its failure does not count if the successor is no longer pending.
on_pending() {
  local pending
  "$@" && return 0
  pending=$(squeue --noheader --user="$UID" --states=PENDING --format=%i) && ! grep -qx "$next" <<<"$pending"
}
end_chain() {
  [[ -n $next ]] || return 0
  retry on_pending scancel --quiet --state=PENDING "$next" ||
    echo "job $next could not be cancelled, so the chain goes on" >&2
  scancel --quiet --state=RUNNING --batch --signal=USR1 "$next" || true # It may have started just now.
}
# The successor learns the count from its comment. Without a pause and a limit, jobs would fail for ever.
count_failed_start() {
  if ((++failed_starts >= max_failed_starts)); then
    echo "$failed_starts starts in a row have failed, so the chain ends" >&2
    end_chain
  elif [[ -n $next ]]; then
    local seconds=$((pause << (failed_starts - 1)))
    echo "the engine did not come up; job $next tries again in $seconds s" >&2
    retry on_pending scontrol update JobId="$next" StartTime="now+$seconds" \
      Comment="failed_starts=$failed_starts" && return 0
    echo "job $next could not be postponed, so the chain ends" >&2
    end_chain
  fi
}

llmflow-vllm serve --ends-at "$end" --drain-timeout "$drain" "$@" &
engine=$!
finish() {
  local status=0
  wait "$engine" || status=$?
  case $status in
    0 | 75 | 137) ;; # The engine left, failed in service or was killed, and the successor takes over.
    78) end_chain ;; # The successor would be refused in the same way.
    *) count_failed_start ;;
  esac
  exit "$status"
}
stop() {
  kill "$engine" || true
  finish
}
trap 'stop' TERM
trap 'end_chain; stop' USR1
[[ -z $ending ]] || kill -USR1 $$

# Lift the dependency ahead of the drain, unless the engine has ended by then.
overlap_in=$((end - drain - load - $(date +%s)))
[[ -z $next ]] || timeout "$((overlap_in > 0 ? overlap_in : 1))" tail --pid="$engine" -f /dev/null ||
  retry on_pending scontrol update JobId="$next" Dependency= &
finish
