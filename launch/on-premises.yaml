# Machines that you reach over SSH. Fill in the CAPITALS, then, from the top of the checkout:
#
#   python -m pip wheel --no-deps --wheel-dir dist .
#   ray up --disable-usage-stats launch/on-premises.yaml
#   ray submit launch/on-premises.yaml launch/pretrain.py -- base data=URL out=URL workers=8
#
# Every machine needs the same Python (3.11 or later, with venv and headers), gcc, g++ and rsync.
cluster_name: strumamba
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: SSH_USER
  # Ray copies this key to the head, which sets the workers up. Make one for this cluster alone.
  ssh_private_key: ~/.ssh/strumamba

file_mounts:
  ~/strumamba/dist: dist

setup_commands:
  - python3 -m venv ~/strumamba/venv
  - |
    cat > ~/strumamba/environment <<END
    source ~/strumamba/venv/bin/activate
    export MLFLOW_TRACKING_URI=MLFLOW_URL
    export RAY_USAGE_STATS_ENABLED=0
    export RAY_JOB_STOP_WAIT_TIME_S=30
    END
  # `ray submit` runs whichever `python` an interactive shell finds.
  - grep -qs strumamba/environment ~/.bashrc || echo 'source ~/strumamba/environment' >> ~/.bashrc
  # pip would keep an installed copy that has the new wheel's version number.
  - python -m pip uninstall --quiet --yes strumamba-dist
  - python -m pip install --quiet "$(ls -t ~/strumamba/dist/strumamba_dist-*.whl | head -1)"

# `ray stop` ends every Ray process of the SSH user on that machine.
head_start_ray_commands:
  - ray stop
  # The head takes the address that SSH reached it at; Ray would take its route to the internet.
  # Ray's second autoscaler, the default, never starts the workers of a `local` provider.
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --node-ip-address="$(echo $SSH_CONNECTION | cut -d' ' -f3)"
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
