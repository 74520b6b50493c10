#!/bin/bash
# Run a command beside a throwaway Azure Blob emulator on loopback, with a dummy key:
#   scripts/with-azurite.sh pytest tests/test_clouds.py
# Needs azurite-blob on the PATH, from `npm install azurite`.
set -euo pipefail

scratch=$(mktemp -d)
port=10100
export AZURITE_ACCOUNTS="tests:ZHVtbXk=" STREAMPCA_TEST_AZURE="http://127.0.0.1:$port/tests"
azurite-blob --blobHost 127.0.0.1 --blobPort $port --location "$scratch" --silent \
    --skipApiVersionCheck --disableTelemetry > "$scratch/log" 2>&1 &
server=$!
trap 'kill $server; wait $server || true; rm -rf "$scratch"' EXIT
until grep -qs listens "$scratch/log"; do
    ((SECONDS < 60)) || { cat "$scratch/log" >&2 && exit 1; }
    sleep 0.5
done
"$@"
