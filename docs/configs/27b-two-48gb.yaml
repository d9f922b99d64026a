# Qwen3.6-27B on two 48 GB cards, such as RTX A6000s. The drafter shares rank 0's.
# The context is what fits: the model's whole 262,144 tokens, or over 131,072 with ECC on.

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
