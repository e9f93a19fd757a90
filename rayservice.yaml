# Rayloom on Kubernetes, with KubeRay 1.7 or later. docs/clusters.md has the steps.
# An API server accepts it under KubeRay's schema. It has never been launched.

# Models and compiled GPU kernels, so that a new pod downloads nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rayloom-cache
spec:
  # Pods on many nodes mount it. Add the storageClassName of a file system that allows that.
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rayloom
spec:
  # After an upgrade, the old cluster has this long to finish its streams. The default is 60.
  rayClusterDeletionDelaySeconds: 1800
  # Clients call rayloom-serve-svc. That has only the workers whose own proxy answers, which
  # KubeRay's readiness probe checks. So give the workers no other probe.
  excludeHeadPodFromServeSvc: true
  # The same app as in serve.production.yaml, which has the reasons.
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: rayloom
        import_path: deployments.app:build
        args:
          model: Qwen/Qwen3-8B
          max_model_len: 16384
          device: cuda
          ingress_replicas: 2
          ingress_max_replicas: 16
          engine_replicas: 1
          engine_max_replicas: 8
          engine_cpus: 2
          postprocess_replicas: 2
          postprocess_max_replicas: 16
        deployments:
          - name: Ingress
            max_surge_percent: 25
            ray_actor_options:
              num_cpus: 1
              resources: {cpu_worker: 1}
              runtime_env: {env_vars: {RAYLOOM_PRELOAD: torch}}
          - name: Engine
            max_surge_percent: 25
          - name: Postprocess
            max_surge_percent: 25
            ray_actor_options: {num_cpus: 1, resources: {cpu_worker: 1}}
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    # Ray's dashboard and jobs API run any code. KubeRay makes a Secret with their token.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &security {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          volumes: &volumes
            - {name: cache, persistentVolumeClaim: {claimName: rayloom-cache}}
          containers:
            - name: ray
              # Build it from the Dockerfile, and put its name here.
              image: &image your-registry/rayloom:0.1.0
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: &env
                - name: RAYLOOM_API_KEY
                  valueFrom: {secretKeyRef: {name: rayloom, key: api-key}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: rayloom, key: hf-token, optional: true}}
                - {name: RAYLOOM_PRELOAD, value: ray}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_HAPROXY_MAXCONN, value: "24000"}
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "86400"}
                - {name: RAY_SERVE_HAPROXY_RETRY_ON, value: "conn-failure\n no option splice-request\n timeout http-request 10s"}
                - {name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S, value: "40"}
                - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: rayloom.edge.middlewares}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - {name: RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S, value: "2"}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
              resources: {limits: {cpu: 8, memory: 32Gi}}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 10
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: *env
                volumeMounts: *mounts
                resources: {limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}}
      # For engines with a tensor_parallel_size of 4. All their GPUs must be in one pod.
      - groupName: multi-gpu
        minReplicas: 0
        maxReplicas: 4
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: *env
                volumeMounts: *mounts
                resources: {limits: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}}
      - groupName: cpu
        minReplicas: 2
        maxReplicas: 6
        rayStartParams: {resources: '"{\"cpu_worker\": 8}"'}
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: *env
                volumeMounts: *mounts
                resources: {limits: {cpu: 8, memory: 16Gi}}
