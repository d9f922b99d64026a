# The whole bfloat16 Qwen3.6-27B on one 48 GB card, and the drafter on another. No round waits for a slow link between
# the cards, but one card reads all the weights, and the context is short: what fits, about 50,000 tokens.
# It needs 47.4 GiB on the first card, so ECC must be off.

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
      tensor_parallel_size: 1
      language_model_only: true  # the vision tower would take a third of the context
      max_num_seqs: 2
      prefix_snapshots: 4
      max_num_batched_tokens: 512  # enough to keep this card busy; the graphs of 2,048 would take 14,000 tokens' room
      gpu_memory_utilization: 0.97
