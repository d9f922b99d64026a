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
      drafter_revision: "0919688658996800f86b895034249700e9481106"  # the one that Weaver's authors pair it with
      drafter_head: trymirai/weaver
      drafter_head_revision: 309ceb4b1a6c44e6a3dfaeab8db1547e904254f8
      speculation: both  # the model's own MTP head helps the drafter, for as long as that pays
      learned_dir: /var/lib/coppice/qwen3.6-27b-drafter  # keeps the head that is learnt if Weaver does badly
      tensor_parallel_size: 2
      max_model_len: 262144
      prefix_snapshots: 32  # four for each of eight agents
