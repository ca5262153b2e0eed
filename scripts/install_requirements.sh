#!/bin/sh
# Install requirements.txt with the build of torch for a major version of CUDA:
#   scripts/install_requirements.sh 12|13 [OPTION of `uv pip install`]...
set -eu
requirements="$(dirname "$0")/../requirements.txt"
cuda_version=${1:?expected the major version of CUDA: 12 or 13}
shift

case "$cuda_version" in
    13) uv pip install --no-deps -r "$requirements" "$@" ;;
    12)
        # The pinned CUDA libraries are those of CUDA 13. torch's own metadata pins those of 12.6.
        grep -vE '^(cuda|nvidia)-' "$requirements" | uv pip install --torch-backend cu126 -r - "$@"
        ;;
    *)
        echo "error: the major version of CUDA must be 12 or 13, got '$cuda_version'" >&2
        exit 2
        ;;
esac
