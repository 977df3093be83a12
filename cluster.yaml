# A Ray cluster on AWS for experiments/cluster.yaml: a GPU head for the learner, and spot CPU workers on demand.
# docs/clusters.md has the commands, and says what has been run.
cluster_name: runsleuth
max_workers: 8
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
docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: learner
available_node_types:
  learner:
    resources: {CPU: 2, GPU: 1} # of 8 cores: the rest are left to Ray's head and the driver
    node_config:
      InstanceType: g6.2xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  runners:
    min_workers: 0
    max_workers: 8 # twice what 64 runners need, to leave room for a sweep and for lost spot instances
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
      # The launcher gives only the head access to S3. A sweep's trials write from here too:
      # IamInstanceProfile: {Name: ray-autoscaler-v1}

# Only the dependencies. `runsleuth submit` ships the package itself with each job.
file_mounts:
  ~/constraints.txt: ./constraints.txt
cluster_synced_files: []
setup_commands:
  - pip install --quiet --requirement ~/constraints.txt

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
