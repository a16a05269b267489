# shellcheck shell=bash
# A real Docker engine. The test machine reaches no registry, so the public base images that our
# Dockerfiles name are made here from Debian's packages.

apt_install docker.io mmdebstrap
# From version 23 on, the docker command builds through this plugin. Debian 12 has none.
conda_install buildx docker-buildx=0.16.2
mkdir -p /usr/local/lib/docker/cli-plugins
ln -sf "$TESTBED/conda/buildx/bin/docker-buildx" /usr/local/lib/docker/cli-plugins/

engine="$TESTBED/docker"
export DOCKER_HOST="unix://$engine/docker.sock"
# The engine has no bridge, so a container that needs packages takes the host's network.
export NOXYARD_DOCKER_NETWORK=host

stop_engine() {
    kill "$1"
    timeout 30 tail --pid="$1" -f /dev/null
}

if ! docker version >/dev/null 2>&1; then
    mkdir -p "$engine"
    rm -f "$engine/pid"
    setsid dockerd --data-root "$engine/data" --exec-root "$engine/exec" --pidfile "$engine/pid" \
        -H "$DOCKER_HOST" --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
        --bridge=none </dev/null >"$engine/log" 2>&1 &
    disown
    if ! timeout 60 sh -c 'until docker version >/dev/null 2>&1; do sleep 0.5; done'; then
        tail -n 30 "$engine/log" >&2
        false
    fi
    on_exit stop_engine "$(cat "$engine/pid")"
fi

# The image trusts what the machine trusts: packages come through a cache with its own certificate.
make_base_image() {
    local suite="$1" bundle=/etc/ssl/certs/ca-certificates.crt
    local archive="$engine/$suite.tar"
    ! docker image inspect "debian:$suite-slim" >/dev/null 2>&1 || return 0
    mmdebstrap --quiet --variant=apt --include=ca-certificates \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook="upload $bundle /usr/local/share/ca-certificates/machine.crt" \
        --customize-hook="upload $bundle $bundle" \
        "$suite" "$archive"
    docker import --change "ENV SSL_CERT_FILE=$bundle REQUESTS_CA_BUNDLE=$bundle PIP_CERT=$bundle" \
        --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
        --change 'CMD ["bash"]' "$archive" "debian:$suite-slim" >/dev/null
    rm "$archive"
}

make_base_image trixie &
trixie_job=$!
make_base_image bookworm
wait "$trixie_job"
