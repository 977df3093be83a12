# A Ray cluster on AWS for experiments/cluster.yaml: a GPU head for the learner, and spot CPU workers on demand.
# It needs the roles in cluster-roles.yaml. docs/clusters.md has the commands, and says what has been run.
cluster_name: runsleuth
max_workers: 3
upscaling_speed: 8
idle_timeout_minutes: 5
auth_mode: token # `ray up` gives the nodes this machine's ~/.ray/auth_token

# The launcher's security group lets the nodes reach each other, and lets in only SSH from outside. No rule is added
# here, so Ray's ports stay closed. The dashboard is reached through `ray dashboard cluster.yaml`, an SSH tunnel.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# One image on every node, since Ray needs the same versions of itself and of Python throughout.
# It has no CUDA: torch's wheel brings the libraries to the head, and `--gpus` lets in the machine's driver.
docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]
  head_run_options: ["--gpus all"]

head_node_type: learner
available_node_types:
  learner:
    resources: {CPU: 2, GPU: 1} # of 8 cores: the rest are left to Ray's head and the driver
    node_config:
      InstanceType: g6.2xlarge
      # AWS keeps this name pointed at its latest image with NVIDIA's driver and Docker, in each region.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: runsleuth-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  runners:
    min_workers: 0
    max_workers: 3 # twice what 24 runners need, to leave room for a sweep and for lost spot instances
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image # for its Docker
      IamInstanceProfile: {Name: runsleuth-worker} # A sweep's trials write to S3 from here.
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

# Only the dependencies are installed. `runsleuth submit` ships the package itself with each job.
file_mounts:
  ~/constraints.txt: ./constraints.txt
  ~/pyproject.toml: ./pyproject.toml
cluster_synced_files: []
setup_commands: # on every node, before the commands of its own kind
  - |
    python -c '
    import sys, tomllib
    project = tomllib.load(sys.stdin.buffer)["project"]
    print(*project["dependencies"], sep="\n")
    for extra in sys.argv[1:]:
        print(*project["optional-dependencies"][extra], sep="\n")
    ' wandb mlflow optuna < ~/pyproject.toml > ~/requirements.txt
head_setup_commands:
  - pip install --quiet --constraint ~/constraints.txt --requirement ~/requirements.txt boto3
  # If this fails, Ray is not started, and so no worker is rented.
  - |
    python -c '
    import sys, torch
    try:
        torch.ones(2, device="cuda").sum().item()
    except Exception as error:
        sys.exit(f"torch {torch.__version__} cannot use a GPU on the head, which is rented until `ray down`: {error}")
    '
worker_setup_commands:
  # With the CPU build of torch in place, the second command fetches none of CUDA's libraries.
  - pip install --quiet --constraint ~/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch
  - pip install --quiet --constraint ~/constraints.txt --requirement ~/requirements.txt

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
