#!/usr/bin/env bash
# retry.sh COMMAND...: run a psembed command, and again after a fault that may pass. Exits with its last code.
# Give it a --run-id, so that each try goes on from the last one's checkpoint.
set -u
tries=${PSEMBED_TRIES:-3} pause=${PSEMBED_PAUSE:-300}

for ((try = 1; ; try++)); do
  "$@"
  code=$?
  # 1: unforeseen. 4: a server or the storage is away, or another process is at work. 137: killed.
  [[ $code =~ ^(1|4|137)$ && $try -lt $tries ]] || exit "$code"
  echo "try $try of $tries ended with code $code; the next is in $pause s" >&2
  sleep "$pause"
done
