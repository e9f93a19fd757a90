# Start with: serve run serve.yaml
# docs/configuration.md lists every key under `args`.

http_options:
  host: 127.0.0.1  # Set RAYLOOM_API_KEY before you open this up.
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # Ray's workers are forked from a process that has its imports done. See docs/starting.md.
      RAYLOOM_PRELOAD: ray
      # HAProxy is Linux only. Elsewhere, remove its line.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # HAProxy does not start unless `ulimit -Hn` is over 2.5 times this.
      RAY_SERVE_HAPROXY_MAXCONN: "6400"
      # When replicas change, HAProxy ends the streams that are still open after this long.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "86400"
      # Serve has no settings for the last two lines. Without them, HAProxy misses the disconnect of
      # a client that awaits its answer, and keeps a connection that never sends its headers.
      RAY_SERVE_HAPROXY_RETRY_ON: "conn-failure\n no option splice-request\n timeout http-request 10s"
      # HAProxy closes a connection that neither sends nor takes what it should for this long.
      RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S: "40"
      # Serve answers 500 to some headers, and lets a client hide its disconnect with another.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: rayloom.edge.middlewares
      # A frozen replica never drains, and would keep its CPUs and its connections for a day.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # One machine has no load balancer in front that needs time to notice a shutdown.
      RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S: "1"
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "1"
      # Serve gives a proxy three times this long to start, and `serve run` fails if it is late.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
      # Serve calls deprecated parts of Ray, and warns of it at every start.
      PYTHONWARNINGS: "ignore::DeprecationWarning"
      # By default, Ray's housekeeping and every other program come before the engine.
      RAY_worker_niceness: "0"
      # Slower timers and less bookkeeping, since Ray shares its cores with a CPU engine.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "10000"
      RAY_event_stats: "0"
      RAY_task_events_report_interval_ms: "0"

applications:
  - name: rayloom
    import_path: deployments.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      # A larger model, for a GPU of 24 GB or more:
      # model: Qwen/Qwen3-8B
      # max_model_len: 16384
      # docs/several-models.md shows how to serve more than one.

    # Serve's own options apply to Ingress, Engine and Postprocess. A change here, unlike one
    # under `args`, restarts no replica that it does not have to.
    # deployments:
    #   - name: Postprocess
    #     num_replicas: 2
    #   - name: Ingress
    #     user_config: {max_body_bytes: 1000000}
