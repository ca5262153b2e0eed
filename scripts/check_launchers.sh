#!/bin/bash
# Slow checks of the ways to start training, on the CPU. Run them after `make setup`.
#   scripts/check_launchers.sh CHECK...
#
#   torchrun     two nodes on loopback: both losses, with GradInit
#   install      a wheel and a git URL, each in an empty environment in another directory
#   slurm        train.sbatch on a private cluster: signal, save, requeue and finish
#   image        build the image; train, stop, resume, transcribe, download and compile in it
#   apptainer    `slurm` in the image, converted to a sandbox directory
#   kubernetes   validate kubernetes.yaml, and run its command in two containers
#
# They need Slurm and munge, buildah and podman, or Apptainer. BASE sets the image's base, and
# STEPS the length of the runs.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
bin="$project/.venv/bin"
work=$(mktemp -d)
image=localhost/conformer-recipe containers=()
clean_up() {
    for container in "${containers[@]}"; do podman rm --force --volumes --time 0 "$container"; done
    rm -rf "$work"
}
trap clean_up EXIT
cd "$work"
export OMP_NUM_THREADS=1
steps=${STEPS:-30}
short=(trainer.accelerator=cpu "trainer.max_steps=$steps" "data.cache_dir=$work/cache")

wait_until() {
    local deadline=$((SECONDS + 900))
    until "$@"; do
        ((SECONDS < deadline)) || { echo "error: timeout of: $*" >&2; return 1; }
        sleep 1
    done
}

check_torchrun() {
    local port nodes=()
    port=$("$bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    for node in 0 1; do
        "$bin/torchrun" --nnodes 2 --nproc-per-node 1 --node-rank "$node" \
            --master-addr 127.0.0.1 --master-port "$port" "$project/train.py" --multirun \
            loss=ctc,rnnt +gradinit=true init.iterations=3 output_dir=nodes "${short[@]}" &
        nodes+=($!)
    done
    for node in "${nodes[@]}"; do wait "$node"; done
    ls nodes/{0,1}/{gradinit,metrics}.json
}

train_installed() {
    local name=$1 source=$2
    local -x PYTHONPATH=
    "$bin/python" -m venv --without-pip "$name"
    "$bin/uv" pip install --quiet --python "$name/bin/python" "$source"
    "$name/bin/python" -c 'import conf; print(conf.__file__)' | grep -F "$work/$name/"
    "$name/bin/asr-train" "output_dir=$name-run" "${short[@]}"
    ls "$name-run"/{best.ckpt,metrics.json}
}

check_install() {
    git clone --quiet "$project" source
    "$bin/uv" build --quiet --wheel --out-dir dist source
    rm -rf source
    train_installed wheel dist/*.whl
    train_installed git "git+file://$project"
}

is_job_in_state() { [[ $(squeue --noheader --states=all --jobs "$1" --format %T) =~ $2 ]]; }
has_checkpoint_or_failed() { compgen -G "outputs/slurm-$1-*/last.ckpt" || is_job_in_state "$1" FAILED; }

# The part of `slurm` and `apptainer` that runs inside local_slurm.sh.
check_requeue() {
    local job
    unset OMP_NUM_THREADS
    job=$(PATH="$bin:$PATH" sbatch --parsable --output job.log --ntasks-per-node 2 --cpus-per-task 1 \
        --gres none --gpus-per-task 1 "$project/scripts/train.sbatch" \
        trainer.accelerator=cpu trainer.max_time=00:00:00:45 "data.cache_dir=$work/cache")
    trap 'cat job.log; clean_up' EXIT
    wait_until has_checkpoint_or_failed "$job"
    # The limit is now within the 300 seconds of --signal, which Slurm checks every 30 seconds.
    scontrol update "JobId=$job" TimeLimit=5
    wait_until is_job_in_state "$job" 'PENDING|COMPLETED|FAILED|TIMEOUT'
    scontrol update "JobId=$job" TimeLimit=60 StartTime=now
    wait_until is_job_in_state "$job" 'COMPLETED|FAILED|TIMEOUT'
    is_job_in_state "$job" COMPLETED
    grep -q "Saved step" job.log
    grep -q "resume from step" job.log
    ls outputs/slurm-"$job"-*/metrics.json
}

check_slurm() { "$project/scripts/local_slurm.sh" "$project/scripts/check_launchers.sh" requeue; }

build_image() {
    buildah build --layers --isolation chroot ${BASE:+--build-arg "BASE=$BASE"} --tag "$image" "$project"
    install -d -m 777 outputs data tmp
    # A uid with no name and no home. The containers share /tmp, so each kernel compiles once.
    run_options=(--user 4321:4321 --env OMP_NUM_THREADS --volume "$work/outputs:/outputs"
        --volume "$work/data:/data:ro" --volume "$work/tmp:/tmp")
}

run_container() { podman run --rm --network none "${run_options[@]}" "$@"; }
is_file_written_or_stopped() { [ -e "$1" ] || [ "$(podman inspect -f '{{.State.Running}}' "$2")" = false ]; }

check_image_resume() {
    local container step
    container=$(podman run --detach --network none "${run_options[@]}" "$image" output_dir=/outputs/demo)
    containers+=("$container")
    wait_until is_file_written_or_stopped outputs/demo/last.ckpt "$container"
    podman stop --time 120 "$container"
    podman logs "$container" 2>&1 | tee stopped.log
    [ "$(podman wait "$container")" -eq 143 ]
    step=$(grep -oP 'Saved step \K\d+' stopped.log)
    run_container "$image" output_dir=/outputs/demo "trainer.max_steps=$((step + steps))" | tee resumed.log
    grep -q "resume from step $step" resumed.log
    run_container "$image" asr-transcribe /outputs/demo/best.ckpt recipe/data/demo/audio/zac.opus
}

check_image_download() {
    local options=(data=librispeech data.url=http://127.0.0.1:8000 data.dev=null data.test=null
        data.dev_share=0 trainer.max_steps=2 encoder.layers=1)
    (cd "$project" && "$bin/python" -c "import pathlib, tests.data.helpers as helpers
helpers.write_librispeech(pathlib.Path('$work'), 'train-clean-100')")
    tar -czf data/train-clean-100.tar.gz LibriSpeech
    run_container "$image" sh -c 'python -m http.server -b 127.0.0.1 -d /data 8000 & asr-train "$@"' \
        sh "${options[@]}" output_dir=/outputs/downloaded
    # With no server, and the cache that this prepared on a read-only mount.
    run_container --volume "$work/outputs/.cache:/outputs/.cache:ro" "$image" "${options[@]}" \
        compile=true output_dir=/outputs/compiled 2>&1 | tee compiled.log
    [ "$(grep -c read-only compiled.log)" -eq 0 ]
    ls outputs/{downloaded,compiled}/metrics.json tmp/torchinductor_*/*/*.so
}

# The stand-in library answers as a driver for CUDA 12.4 does.
check_image_old_driver() {
    echo 'int cuInit(int flags) { return 0; } int cuDriverGetVersion(int *v) { *v = 12040; return 0; }' \
        >data/driver.c
    run_container "$image" sh -c 'gcc -shared -fPIC -o /tmp/libcuda.so.1 /data/driver.c &&
        ! LD_LIBRARY_PATH=/tmp asr-train trainer.max_steps=1' 2>&1 | tee driver.log
    grep -q "supports CUDA 12.4.*needs driver 580" driver.log
    run_container "$image" printenv NVIDIA_REQUIRE_CUDA | grep -Fx 'cuda>=13.0'
}

check_image() {
    build_image
    check_image_resume
    check_image_download
    check_image_old_driver
}

check_apptainer() {
    build_image
    buildah push --disable-compression "$image" oci:image
    apptainer build --disable-cache --sandbox sandbox oci:image
    rm -rf image
    # A user namespace, also for root: most clusters run Apptainer unprivileged.
    APPTAINER_USERNS=1 CONFORMER_IMAGE="$work/sandbox" PYTHONPATH='' check_slurm
}

# The pods are two containers in one network namespace, each with one CPU rank.
check_kubernetes() {
    local manifest="$project/scripts/kubernetes.yaml" arguments network=none nodes=()
    "$bin/uv" tool run kubernetes-validate --strict "$manifest"
    build_image
    cp -r "$project"/recipe/data/demo/* data
    mapfile -t arguments < <("$bin/python" -c 'import sys, yaml
_, job = yaml.safe_load_all(sys.stdin)
print(*job["spec"]["template"]["spec"]["containers"][0]["args"], sep="\n")' <"$manifest")
    arguments=("${arguments[@]/--nproc-per-node=*/--nproc-per-node=1}")
    arguments=("${arguments[@]/--master-addr=*/--master-addr=127.0.0.1}")
    for node in 0 1; do
        nodes+=("$(podman run --detach --network "$network" --env GLOO_SOCKET_IFNAME=lo \
            "${run_options[@]}" "$image" "${arguments[@]/\$(NODE_RANK)/$node}" "trainer.max_steps=$steps")")
        containers=("${nodes[node]}" "${containers[@]}")
        network="container:${nodes[0]}"
    done
    podman logs --follow "${nodes[0]}"
    [ "$(podman wait "${nodes[@]}" | sort -u)" = 0 ]
    ls outputs/conformer/metrics.json
}

for check in "${@:?name a check: torchrun, install, slurm, image, apptainer or kubernetes}"; do
    "check_$check"
    echo "passed: $check"
done
