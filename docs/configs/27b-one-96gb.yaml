# Qwen3.6-27B on one 96 GB card, such as an RTX PRO 6000.

http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: coppice
    route_prefix: /
    import_path: serve_app.deployments:build
    args:
      model: Qwen/Qwen3.6-27B
      drafter: z-lab/Qwen3.6-27B-DFlash
      learned_dir: /var/lib/coppice/qwen3.6-27b-drafter  # keeps what the drafter learns across restarts
      placement: fused
      max_model_len: 262144
