#!/usr/bin/env bash
# every.sh SECONDS COMMAND...: run a psembed command now, and then at each multiple of SECONDS on the Unix clock.
# This is cron for a container that is not root. The run id is the start of the period, so a restart repeats no work.
set -u
period=${1:-}
[[ $period =~ ^[1-9][0-9]*$ && $# -gt 1 ]] || { echo "usage: every.sh SECONDS COMMAND..." >&2; exit 2; }
shift

while true; do
  start=$(($(date +%s) / period * period))
  id=$(TZ=UTC printf '%(%Y%m%dT%H%M%SZ)T' "$start")
  "$@" --run-id "$id"
  echo "run $id ended with code $?" >&2
  left=$((start + period - $(date +%s)))
  sleep $((left > 0 ? left : 0))
done
