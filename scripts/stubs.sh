#!/usr/bin/env bash
# Writes the Python stubs for proto/, or with --check fails if the committed ones differ.
# grpcio-tools 1.71 targets protobuf 5.29, which is vLLM's floor; its stubs also load on 6 and 7.
set -euo pipefail
cd "$(dirname "$0")/.."

tree=libs/common/src/rollpool
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

"${UV:-uv}" run --quiet --no-project --isolated \
    --with grpcio-tools==1.71.0 --with mypy-protobuf==3.6.0 --with 'setuptools<81' \
    python -m grpc_tools.protoc -I proto \
    --python_out="$out" --grpc_python_out="$out" \
    --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
    proto/rollpool/v1/*.proto proto/rollpool/internal/v1/*.proto
touch "$out"/rollpool/{v1,internal,internal/v1}/__init__.py
# A file without a service needs no gRPC stub.
grep -L 'class ' -r "$out" --include '*_grpc.py' | sed 'p;s/$/i/' | xargs rm -f

for package in v1 internal; do
    if [ "${1:-}" = --check ]; then
        diff -r -x __pycache__ "$out/rollpool/$package" "$tree/$package" ||
            { echo "The stubs are out of date: run make stubs" >&2; exit 1; }
    else
        mkdir -p "$tree/$package"
        find "$tree/$package" -name '*_pb2*.py*' -delete
        cp -r "$out/rollpool/$package" "$tree/"
    fi
done
