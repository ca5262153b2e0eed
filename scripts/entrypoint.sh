#!/bin/sh
# The image's entry point: options go to asr-train, and anything else is a command to run.
set -eu

# Any uid will do. It may have no name and no home, and kernel caches must stay on this node.
[ -w "${TMPDIR:-}" ] || export TMPDIR=/tmp # Apptainer passes the host's value, but may not mount it
scratch="$TMPDIR/conformer-recipe-$(id -u)"
[ -d "$scratch" ] || mkdir -m 700 "$scratch" || true # another rank may have made it
[ "$(stat -c %u "$scratch")" = "$(id -u)" ] || scratch=$(mktemp -d)
export USER="${USER:-uid$(id -u)}"
export NUMBA_CACHE_DIR="${NUMBA_CACHE_DIR:-$scratch/numba}"
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$scratch/triton}"
export MPLCONFIGDIR="${MPLCONFIGDIR:-$scratch/matplotlib}"
export HYPOTHESIS_STORAGE_DIRECTORY="$scratch/hypothesis"
[ -w "${HOME:-}" ] || export HOME="$scratch"
# In Apptainer, /outputs is read-only unless it is bound. The data cache is then in ~/.cache.
[ "${XDG_CACHE_HOME:-}" != /outputs/.cache ] || [ -w /outputs ] || unset XDG_CACHE_HOME

case "${1:-}" in
    "" | -* | *=*) set -- asr-train "$@" ;;
esac
exec "$@"
