# A small head on AWS that starts GPU machines when a job asks for them. Fill in the CAPITALS,
# then, from the top of the checkout, with boto3 installed:
#
#   python -m pip wheel --no-deps --wheel-dir dist .
#   ray up --disable-usage-stats launch/aws.yaml
#   ray submit launch/aws.yaml launch/pretrain.py -- base data=URL out=URL workers=8 device=cuda
#   ray down launch/aws.yaml
cluster_name: strumamba
auth_mode: token
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  # Stopped machines would go on costing money for their disks.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # Keeps sharding and training off the machine that runs the driver.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # Must allow EC2, the buckets, ssm:GetParameters, and iam:PassRole for the workers' role.
      IamInstanceProfile: {Name: HEAD_PROFILE}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      # Must allow the buckets.
      IamInstanceProfile: {Name: WORKER_PROFILE}
      BlockDeviceMappings: *disk
      # A job resumes from its last checkpoint when a spot machine is taken back.
      InstanceMarketOptions: {MarketType: spot}

initialization_commands:
  - cloud-init status --wait || true
  - sudo apt-get update -qq
  - sudo apt-get install -qq --yes -o DPkg::Lock::Timeout=600 g++ python3-dev python3-venv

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
# The autoscaler needs boto3. Naming aiobotocore keeps pip to a release that S3 reads work with.
head_setup_commands:
  - python -m pip install --quiet boto3 aiobotocore

head_start_ray_commands:
  - ray stop
  # The head takes the address that SSH reached it at; Ray would take its route to the internet.
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6379 --node-ip-address="$(echo $SSH_CONNECTION | cut -d' ' -f3)"
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
