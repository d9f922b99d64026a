# Qwen3.6-27B over two 96 GB cards. The drafter shares rank 0's.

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
      tensor_parallel_size: 2
      max_model_len: 262144
