# `serve deploy cluster/serve.yaml`, for the cluster of launcher.yaml. docs/operations.md explains it.
proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: mercury
    import_path: mercury_serve.deploy.serve_config:build
    args:  # A change here replaces the replicas, a few at a time.
      gateway_nodes: true
      settings:
        model: mercury-mini
        keys_file: /etc/mercury/keys.yaml
        log_format: json
    deployments:  # A change here restarts nothing.
      - name: Gateway
        num_replicas: 2
        user_config:
          max_body_bytes: 4194304
