# Rayloom on the cluster that cluster.yaml starts. docs/clusters.md explains the choices.
# On the head node: serve deploy serve.production.yaml

# The head and each node that has a replica run an HAProxy, and any of them answers any request.
# Put a load balancer in front, which checks /-/healthz on port 8000 of each node.
proxy_location: EveryNode

http_options:
  # The ingress replicas bind this address too, and HAProxy must reach them from another node.
  # Keep the cluster on a private network, and set RAYLOOM_API_KEY on its nodes.
  host: 0.0.0.0
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      RAYLOOM_PRELOAD: ray
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_HAPROXY_MAXCONN: "24000"
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n no option splice-request\n timeout http-request 10s"
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "40"
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: rayloom.edge.middlewares
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"

applications:
  - name: rayloom
    import_path: deployments.app:build
    args:
      model: Qwen/Qwen3-8B
      max_model_len: 16384
      # The cluster may have no GPU yet when the app is built.
      device: cuda
      ingress_replicas: 2
      ingress_max_replicas: 16
      engine_replicas: 1
      engine_max_replicas: 8
      engine_cpus: 2
      # For a model that needs several GPUs, such as a 70B one on four H100s:
      # tensor_parallel_size: 4
      postprocess_replicas: 2
      postprocess_max_replicas: 16

    # max_surge_percent starts a new replica before a redeploy ends an old one. cpu_worker keeps
    # the text work off the GPU nodes, so that those can be given back.
    deployments:
      - name: Ingress
        max_surge_percent: 25
        # These replace all of the app's own options, so the ingress's template is named again.
        ray_actor_options:
          num_cpus: 1
          resources: {cpu_worker: 1}
          runtime_env: {env_vars: {RAYLOOM_PRELOAD: torch}}
      - name: Engine
        max_surge_percent: 25
      - name: Postprocess
        max_surge_percent: 25
        ray_actor_options: {num_cpus: 1, resources: {cpu_worker: 1}}
