#!/bin/bash
# Run a command beside a throwaway S3 server on loopback:  scripts/with-s3.sh pytest
# The server is SeaweedFS, from the PATH or $WEED:  micromamba create -p PREFIX -c conda-forge seaweedfs
set -euo pipefail

scratch=$(mktemp -d)
export AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummysecret AWS_EC2_METADATA_DISABLED=true
export AWS_ENDPOINT_URL=http://127.0.0.1:18333 STREAMPCA_TEST_S3=http://127.0.0.1:18333
export NO_PROXY="127.0.0.1${NO_PROXY:+,$NO_PROXY}"

identity() { printf '{"name": "%s", "actions": [%s], "credentials": [{"accessKey": "%s", "secretKey": "dummysecret"}]}' "$1" "$2" "$1"; }
printf '{"identities": [%s, %s]}' "$(identity dummy '"Admin", "Read", "Write", "List"')" \
    "$(identity reader '"Read", "List"')" > "$scratch/identities.json"

options=(
    -dir="$scratch" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
    -master.port=19333 -master.volumeSizeLimitMB=512 -volume.port=18080 -volume.max=40
    -filer.port=18888 -filer.localSocket="$scratch/filer.sock"
    -s3 -s3.port=18333 -s3.port.iceberg=0 -s3.localSocket="$scratch/s3.sock"
    -s3.config="$scratch/identities.json"
)
env -C "$scratch" "${WEED:-weed}" server "${options[@]}" > "$scratch/server.log" 2>&1 &
server=$!
stop() {
    kill -KILL "$server" 2> /dev/null || true
    wait "$server" 2> /dev/null || true
    rm -rf "$scratch"
}
trap stop EXIT

until (: < /dev/tcp/127.0.0.1/18333) 2> /dev/null; do
    if ! kill -0 "$server" 2> /dev/null || ((SECONDS > 60)); then
        tail "$scratch/server.log" >&2
        exit 1
    fi
    sleep 0.3
done
"$@"
