# Machines that you reach by SSH, and that share a directory. See docs/clusters.md.
#   ray up cluster/ray.yaml && ray dashboard cluster/ray.yaml
cluster_name: gsvln
provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [FIRST_WORKER_ADDRESS, SECOND_WORKER_ADDRESS]
auth:
  ssh_user: YOUR_NAME
# A job uses the nodes that are there when it starts, so all are kept up.
min_workers: 2
max_workers: 2

# /shared/gsvln is the checkout after `make install`, and /shared/huggingface holds what `gsvln download` fetched.
# Nothing here calls `ray stop`, which would end every Ray on a machine, other people's too.
head_start_ray_commands:
  - >-
    source /shared/gsvln/.venv/bin/activate && HF_HOME=/shared/huggingface HF_HUB_OFFLINE=1
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    source /shared/gsvln/.venv/bin/activate && HF_HOME=/shared/huggingface HF_HUB_OFFLINE=1
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
