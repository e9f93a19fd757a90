# A Ray cluster for Rayloom on AWS. docs/clusters.md has the steps, which begin before `ray up`.
# It passes Ray's validation, and has never been launched.

cluster_name: rayloom
max_workers: 18
upscaling_speed: 1.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # The launcher adds SSH from anywhere, and all traffic between the nodes.
  security_group:
    GroupName: rayloom
    IpPermissions:
      - IpProtocol: tcp
        FromPort: 8000
        ToPort: 8000
        # Private addresses only, since the nodes have public ones too.
        IpRanges: [{CidrIp: 10.0.0.0/8}, {CidrIp: 172.16.0.0/12}, {CidrIp: 192.168.0.0/16}]

auth:
  ssh_user: ubuntu

docker:
  container_name: rayloom
  # One image everywhere, because every node must run the same Ray and Python.
  image: rayproject/ray:2.61.0-py312-gpu
  run_options:
    - --ulimit nofile=65536:65536
    # Ray's workers are forked from a process that has its imports done.
    - --env RAYLOOM_PRELOAD=ray
    # Ray Serve reads these when it starts. With `serve deploy` they must be set here.
    - --env RAY_SERVE_ENABLE_HA_PROXY=1
    - --env RAY_SERVE_THROUGHPUT_OPTIMIZED=1
    - --env RAY_SERVE_HAPROXY_MAXCONN=24000
    - --env RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=86400
    - "--env 'RAY_SERVE_HAPROXY_RETRY_ON=conn-failure\n no option splice-request\n timeout http-request 10s'"
    - --env RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S=40
    - --env RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=rayloom.edge.middlewares
    - --env RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1
    - --env RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S=2
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/home/ray/auth_token
    - --env RAY_USAGE_STATS_ENABLED=0

head_node_type: head
available_node_types:
  head:
    # Offers no CPUs to replicas: it runs Ray's control plane, one HAProxy and the metrics ledger.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # EC2 looks up AWS's newest Deep Learning base image, which has Docker and NVIDIA's driver.
      # The launcher's own choice is Ubuntu 18.04, whose driver is too old for torch's CUDA 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 250, VolumeType: gp3}
  gpu_worker:
    min_workers: 1
    # Two over engine_max_replicas, for the surge of a redeploy.
    max_workers: 10
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge  # one L40S, 48 GB
      ImageId: *image
      BlockDeviceMappings: *disk
  # Started only for engines that fit no other node: those with a tensor_parallel_size over 1.
  multi_gpu_worker:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge  # eight H100s, 80 GB each, with NVLink
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1000, VolumeType: gp3}
  cpu_worker:
    min_workers: 2
    max_workers: 6
    resources: {CPU: 8, cpu_worker: 8}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  /home/ray/rayloom: .
  # Make it with: ray get-auth-token --generate
  /home/ray/auth_token: ~/.ray/auth_token
  # It exports RAYLOOM_API_KEY, and HF_TOKEN if the model is gated.
  /home/ray/secrets.sh: ~/.ray/rayloom-secrets.sh
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  # From a copy, because the mount may be read-only and pip builds in place.
  - cp -r /home/ray/rayloom /tmp/rayloom-build && pip install /tmp/rayloom-build; status=$?; rm -rf /tmp/rayloom-build; test $status = 0

head_start_ray_commands:
  - ray stop
  - . ~/secrets.sh && ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - . ~/secrets.sh && ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
