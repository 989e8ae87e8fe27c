#!/usr/bin/env bash
# Runs one gsvln command on a Ray cluster that lasts as long as the allocation. See docs/clusters.md.
#   sbatch cluster/slurm.sh maps --data /shared/data --out /shared/maps
#SBATCH --job-name=gsvln
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --mem=64G
#SBATCH --time=04:00:00
set -euo pipefail

# The token proves membership of this cluster. Its file is in your home directory, which the nodes share.
RAY_AUTH_TOKEN_PATH=$(mktemp "$HOME/.gsvln-token.XXXXXX")
export RAY_AUTH_TOKEN_PATH RAY_USAGE_STATS_ENABLED=0 HF_HUB_OFFLINE=1
export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0  # Under `uv run`, Ray would upload the working directory and start workers with uv.
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -f "$RAY_AUTH_TOKEN_PATH"' EXIT
python -c "import secrets; print(secrets.token_hex(32), end='')" >"$RAY_AUTH_TOKEN_PATH"

# Ray would see each whole node, so it is told what SLURM gave. Memory comes by node, by CPU or by GPU, or is all there is.
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
gpus=${SLURM_GPUS_ON_NODE:-0}
megabytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus + ${SLURM_MEM_PER_GPU:-0} * gpus))}
start=(ray start --block --num-cpus="$cpus" --num-gpus="$gpus" --object-store-memory=200000000)
((megabytes == 0)) || start+=(--memory=$((megabytes * 1024 * 1024 * 8 / 10)))

# Jobs may share a node, so none uses Ray's fixed ports. Zero lets the system choose, and the head needs two by number.
start+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
read -r port client_port < <(python -c "
import socket
sockets = [socket.create_server(('127.0.0.1', 0)) for _ in range(2)]
print(*(server.getsockname()[1] for server in sockets))")

# This script runs on the first node. A node's address is looked up on another, where its name is not loopback.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
run_on_node() { exec srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$cpus" --nodelist="$@"; }
resolve_host=(python -c "import socket, sys; print(socket.gethostbyname(sys.argv[1]))")
head_ip=$(run_on_node "${nodes[-1]}" "${resolve_host[@]}" "${nodes[0]}")
address=$head_ip:$port
export RAY_ADDRESS=$address  # or parts of Ray would search the node, and find the other jobs too

run_on_node "${nodes[0]}" "${start[@]}" --node-ip-address="$head_ip" --head --port="$port" \
    --ray-client-server-port="$client_port" --include-dashboard=false --temp-dir="/tmp/ray-$SLURM_JOB_ID" &
for node in "${nodes[@]:1}"; do
    run_on_node "$node" "${start[@]}" --node-ip-address="$("${resolve_host[@]}" "$node")" --address="$address" &
done

timeout 600 python - "$address" "${#nodes[@]}" <<'PYTHON'
import sys, time
import ray

ray.init(sys.argv[1], logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

python -m gsvln "$@" --address="$address"
