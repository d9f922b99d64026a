# From one to four replicas of Qwen3.6-27B, each on two 48 GB cards of one node.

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
      gpu_memory_utilization: 0.93  # room for that head's cache
      learned_dir: /var/lib/coppice/qwen3.6-27b-drafter  # keeps the head that is learnt if Weaver does badly
      tensor_parallel_size: 2
      max_num_seqs: 4
    deployments:
      - name: Router
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 3  # for each replica; keep it below max_num_seqs
          upscale_delay_s: 30
          downscale_delay_s: 900  # a new replica must load its weights, and starts with no cached prefixes
