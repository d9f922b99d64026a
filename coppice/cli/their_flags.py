"""The flags of vLLM 0.36 and of SGLang 1.0 and 0.5.9 that we lack, with some that vLLM has dropped."""

RENAMED = {
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "--tp-size": "--tensor-parallel-size",
    "--model-path": "--model",
    "--tokenizer-path": "--tokenizer",
    "--context-length": "--max-model-len",
    "--max-running-requests": "--max-num-seqs",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--disable-radix-cache": "--no-enable-prefix-caching",
    "--kv-offloading-size": "--host-cache-gb",
    "--enable-deterministic-inference": "--exact",
    "--disable-multimodal": "--language-model-only",
    "--watchdog-timeout": "--step-timeout",
    "--json-model-override-args": "--hf-overrides",
    "--preferred-sampling-params": "--override-generation-config",
    "--spec-model": "--drafter",
    "--speculative-model": "--drafter",
    "--speculative-draft-model-path": "--drafter",
    "--speculative-draft-model": "--drafter",
    "--speculative-draft-model-revision": "--drafter-revision",
    "--speculative-draft-window-size": "--drafter-window",
    "--speculative-dflash-draft-window-size": "--drafter-window",
}

# Accepted with a note, by the reason. `--flag=` takes a value, and `--flag=...` any number of them.
UNNEEDED = {
    "tools are always on, and calls and reasoning are read in the form that the chat template uses": """
        --anthropic-disabled-thinking-effort= --chat-template-content-format= --cohere-is-reasoning-model
        --enable-auto-tool-choice --enable-reasoning --enable-strict-thinking --exclude-tools-when-tool-choice-none
        --model-config-parser= --reasoning-config= --reasoning-parser-plugin= --reasoning-parser= --tool-call-parser=
        --tool-parser-plugin= --tool-strict-level=
    """,
    "the drafter's config sets how it drafts, and --tree-nodes sets what a round verifies": """
        --num-speculative-tokens= --spec-tokens= --speculative-adaptive --speculative-adaptive-config=
        --speculative-attention-mode= --speculative-boundary-reduction= --speculative-dflash-block-size=
        --speculative-dflash-draft-kv-ring --speculative-dfly-block-size= --speculative-domino-candidate-pool-size=
        --speculative-draft-attention-backend= --speculative-draft-kv-cache-dtype= --speculative-draft-load-format=
        --speculative-draft-model-quantization= --speculative-draft-sink-size=
        --speculative-dsa-topk-backend= --speculative-dspark-align-verify-tokens-to-graph-tier
        --speculative-dspark-block-size= --speculative-dspark-confidence-sts-path= --speculative-dspark-lm-head-dtype=
        --speculative-dspark-sps-table-path= --speculative-eagle-topk= --speculative-enable-w4a4-mxfp4-megamoe
        --speculative-moe-a2a-backend= --speculative-moe-runner-backend= --speculative-num-draft-tokens=
        --speculative-num-steps= --speculative-token-map= --speculative-use-block-verification
        --speculative-use-rejection-sampling
    """,
    "our --gpu-memory-utilization (0.9) counts working memory too; set that if need be": """
        --kv-cache-memory-bytes= --kv-cache-memory= --mem-fraction-static=
    """,
    "--host-cache-gb sets the host memory that the prefix cache may use, and --disk-cache-dir adds a disk": """
        --disable-hicache-numa-detect --enable-flexkv --enable-hicache --enable-hierarchical-cache
        --enable-linker-mla-dedup --enable-lmcache --enable-unified-cache-external-linker --flexkv-config-file=
        --hicache-host-memory-fraction= --hicache-host-memory-mode= --hicache-io-backend= --hicache-mem-layout=
        --hicache-ratio= --hicache-storage-backend-extra-config= --hicache-storage-backend=
        --hicache-storage-head-partition= --hicache-storage-key-scheme= --hicache-storage-layer-partition=
        --hicache-storage-prefetch-policy= --hicache-storage-prefetch-retry-max-attempts=
        --hicache-storage-prefetch-retry-poll-interval= --hicache-write-policy= --kv-offloading-backend=
        --lmcache-config-file= --swap-space= --unified-cache-external-linker-backend=
        --unified-cache-external-linker-config=
    """,
    "the prefix cache keeps recurrent states by itself; see --prefix-snapshots": """
        --disable-hybrid-kv-cache-manager --disable-hybrid-swa-memory --disable-mamba-decode-tracking
        --enable-decoder-swa-bounded-replay --enable-encoder-swa-bounded-replay --enable-int8-mamba-checkpoint
        --enable-linear-replayssm --enable-linear-replayssm-spec --enable-mamba-cache-stochastic-rounding
        --enable-mamba-shared-prefix-checkpoint --hybrid-cache-checkpoints-level= --hybrid-kvcache-ratio=
        --int8-mamba-ckpt-size= --linear-replayssm-cache-len= --mamba-backend= --mamba-block-size= --mamba-cache-dtype=
        --mamba-cache-mode= --mamba-cache-philox-rounds= --mamba-full-memory-ratio= --mamba-max-states-per-path=
        --mamba-prefill-backend= --mamba-radix-cache-strategy= --mamba-scheduler-strategy= --mamba-ssm-cache-dtype=
        --mamba-ssm-dtype= --mamba-ssu-algorithm= --mamba-track-interval= --max-mamba-cache-size=
        --replayssm-buffer-len= --swa-bounded-replay --swa-full-tokens-ratio= --swa-prefix-tails= --use-replayssm
        --uses-mamba-radix-cache
    """,
    "the prefix cache has one way to name and evict its entries": """
        --cache-aware-admission-threshold= --cache-aware-admission-window= --decode-state-free-radix-default
        --disable-chunked-prefix-cache --enable-session-radix-cache --prefix-cache-retention-interval=
        --prefix-caching-hash-algo= --prefix-match-unit= --radix-cache-backend= --radix-eviction-policy-config=
        --radix-eviction-policy= --strip-thinking-cache
    """,
    "cache pages hold 64 tokens": "--block-size= --c128-page-size= --page-size= --safetensors-prefetch-block-size=",
    "--max-open-requests bounds the running and waiting requests together": """
        --max-num-queued-reqs= --max-num-queued-tokens= --max-queued-requests=
    """,
    "a request's own seed decides its text, whatever else is running": "--random-seed= --seed=",
    "rounds always run as CUDA graphs, for every batch up to --max-num-seqs": """
        --compilation-config= --context-bucket= --cuda-graph-backend-decode= --cuda-graph-backend-prefill=
        --cuda-graph-bs-decode=... --cuda-graph-bs-prefill=... --cuda-graph-bs=... --cuda-graph-config=
        --cuda-graph-max-bs-decode= --cuda-graph-max-bs-prefill= --cuda-graph-max-bs= --cuda-graph-max-seq-len-prefill=
        --cuda-graph-persistence-config= --cuda-graph-persistence= --cuda-graph-prefill-max-context=
        --cuda-graph-sizes=... --cudagraph-capture-sizes=... --disable-cuda-graph --disable-cuda-graph-padding
        --disable-decode-cuda-graph --disable-prefill-cuda-graph --enable-cudagraph-gc --enable-piecewise-cuda-graph
        --enable-torch-compile --enforce-eager --max-cudagraph-capture-size= --max-seq-len-to-capture=
        --optimization-level= --piecewise-cuda-graph-compiler= --piecewise-cuda-graph-max-tokens=
        --piecewise-cuda-graph-tokens=... --sleep-mode-offload-cudagraph --torch-compile-max-bs= -O= -cc=
    """,
    "Coppice has kernels of its own": """
        --attention-backend= --attention-config= --bf16-gemm-backend= --calculate-kv-scales --decode-attention-backend=
        --disable-attn-tp-gather --disable-cascade-attn --disable-flashinfer-autotune
        --disable-flashinfer-cutlass-moe-fp4-allgather --disable-shared-experts-fusion --dsa-decode-backend=
        --dsa-paged-mqa-logits-backend= --dsa-prefill-backend= --dsa-topk-backend= --dsa-triton-union=
        --dsv4-attn-backend= --dsv4-prefill-backend= --enable-amd-monokernel --enable-attn-tp-input-scattered
        --enable-deepseek-v4-fp4-indexer --enable-dense-mlp-attn-tp --enable-dsa-cache-layer-split
        --enable-dsa-fp4-indexer --enable-dsa-fused-indexer --enable-flashindexer --enable-flashinfer-autotune
        --enable-flashmla-prefill-token-packing --enable-fp32-lm-head --enable-fp4-indexer --enable-fused-qk-norm-rope
        --enable-layernorm-sp --enable-lean-attention --enable-megamoe-for-layernorm-sp --enable-nvidia-megakernel
        --enable-shared-experts-attn-tp --enable-tf32-matmul --enable-w4a4-mxfp4-megamoe --enforce-shared-experts-fusion
        --flashinfer-autotune-skip-ops=... --flashinfer-mla-disable-ragged --flashinfer-mxfp4-moe-precision=
        --fp4-gemm-backend= --fp4-gemm-runner-backend= --fp8-gemm-backend= --fp8-gemm-runner-backend=
        --gdn-prefill-backend= --indexer-kv-cache-dtype= --ir-op-priority= --kda-decode-backend= --kda-prefill-backend=
        --kernel-config= --kv-cache-dtype-skip-layers=... --layernorm-sp-min-tokens= --linear-attn-backend=
        --linear-attn-decode-backend= --linear-attn-prefill-backend= --linear-attn-verify-backend= --linear-backend=
        --moe-ascend-ops-config= --moe-backend= --moe-runner-backend= --monokernel --nsa-decode-backend=
        --nsa-prefill-backend= --override-attention-dtype= --prefill-attention-backend=
        --prefill-kv-cache-dequant-dtype= --qsa-indexer-dtype= --remote-instance-weight-loader-backend=
        --sampling-backend= --sleep-mode-backend= --sparse-indexer-topk-backend= --tokenizer-backend=
        --triton-attention-num-kv-splits= --triton-attention-reduce-in-fp32 --triton-attention-split-tile-size=
        --use-fp64-gumbel -ac=
    """,
    "ranks are Ray actors on one node, and find their own link": """
        --all2all-backend= --all2all-timeout-seconds= --cpu-distributed-timeout-seconds= --deepep-config=
        --deepep-dispatcher-output-dtype= --deepep-mode= --deepep-v2-mode= --disable-aiter-allreduce-fusion-in-decode
        --disable-aiter-allreduce-fusion-in-prefill --disable-custom-all-reduce --dist-init-addr= --dist-timeout=
        --distributed-executor-backend= --distributed-timeout-seconds= --enable-aiter-allreduce-fusion
        --enable-flashinfer-allreduce-fusion --enable-fused-moe-sum-all-reduce --enable-mscclpp
        --enable-nccl-comm-suspend --enable-nccl-nvls --enable-p2p-check --enable-quant-communications
        --enable-rocm-allreduce-fusion --enable-symm-mem --enable-torch-symm-mem
        --enforce-disable-flashinfer-allreduce-fusion --flashinfer-a2a-dispatch-type=
        --flashinfer-allreduce-fusion-backend= --master-addr= --master-port= --moe-a2a-backend= --nccl-init-addr=
        --nccl-port= --numa-bind --numa-bind-cpus=... --numa-bind-nodes=... --numa-node=... --pre-warm-nccl --use-ray
        --worker-cls= --worker-extension-cls=
    """,
    "prefill is always in chunks, and the next step is always planned ahead; see --max-num-batched-tokens": """
        --abort-on-priority-when-disabled --async-scheduling --async-scheduling-depth= --batch-notify-size=
        --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule= --default-priority-value=
        --disable-overlap-schedule --disable-priority-preemption --disable-tokenizer-batch-decode
        --dynamic-batch-tokenizer-batch-size= --dynamic-batch-tokenizer-batch-timeout= --enable-batch-sharded-sampling
        --enable-chunked-prefill --enable-dbo --enable-dynamic-batch-tokenizer --enable-dynamic-chunking
        --enable-mixed-chunk --enable-prefill-delayer --enable-prefill-hold --enable-prefill-weight-versions
        --enable-priority-scheduling --enable-single-batch-overlap --enable-tokenizer-batch-encode
        --enable-two-batch-overlap --enable-uniboost-gamma-ada --kv-sharing-fast-prefill
        --long-prefill-token-threshold-adaptive --long-prefill-token-threshold= --max-async-kv-loads-per-step=
        --max-long-partial-prefills= --max-num-active-seqs= --max-num-inflight-kv-loads= --max-num-partial-prefills=
        --max-num-scheduled-tokens= --max-prefill-tokens= --max-running-requests-cap= --min-free-slots-delay=
        --num-continuous-decode-steps= --num-lookahead-slots= --num-scheduler-steps= --preemption-mode=
        --prefill-decode-interval-min-bs= --prefill-decode-interval= --prefill-delayer-fill-ratio=
        --prefill-delayer-kv-high-watermark= --prefill-delayer-max-delay-ms= --prefill-delayer-max-delay-passes=
        --prefill-delayer-mode= --prefill-delayer-queue-min-ratio= --prefill-delayer-stall-ticks=
        --prefill-delayer-token-usage-low-watermark= --prefill-delayer-ttft-ticks= --prefill-hold-max-wait=
        --prefill-hold-ttft-weight= --prefill-max-requests= --prefill-round-robin-balance= --prefill-schedule-interval=
        --priority-scheduling-preemption-threshold= --retraction-policy= --schedule-conservativeness=
        --schedule-low-priority-values-first --schedule-policy= --scheduler-cls= --scheduler-delay-factor=
        --scheduler-recv-interval= --scheduler-reserve-full-isl --scheduling-policy= --shortest-prefill-aging-factor=
        --stream-interval= --tbo-token-distribution-threshold= --ubatch-size= --uniboost-gamma= --watermark=
    """,
    "llguidance enforces every schema": """
        --constrained-json-disable-any-whitespace --constrained-json-max-whitespace-cnt=
        --constrained-json-whitespace-pattern= --disable-outlines-disk-cache --grammar-backend=
        --guided-decoding-backend= --guided-decoding-disable-additional-properties
        --guided-decoding-disable-any-whitespace --guided-decoding-disable-fallback --structured-outputs-config=
    """,
    "see --max-image-tokens, --allowed-media-domains and --language-model-only; video and audio are refused": """
        --allow-local-media-files --allow-private-media-hosts --allowed-local-media-path=
        --allowed-local-media-paths=... --disable-chunked-mm-input --disable-fast-image-processor
        --disable-mm-preprocessor-cache --enable-broadcast-mm-inputs-process --enable-mm-global-cache
        --enable-multimodal --enable-prefix-mm-cache --encoder-cache-size= --image-processor-backend=
        --interleave-mm-strings --keep-mm-feature-on-device --limit-mm-data-per-request= --limit-mm-per-prompt=
        --media-io-kwargs= --media-url-max-file-size-mb= --media-url-timeout= --mm-attention-backend=
        --mm-device-do-normalize --mm-enable-dp-encoder --mm-encoder-attn-backend= --mm-encoder-attn-dtype=
        --mm-encoder-fp8-scale-path= --mm-encoder-fp8-scale-save-every-wrap --mm-encoder-fp8-scale-save-margin=
        --mm-encoder-fp8-scale-save-path= --mm-encoder-tp-mode= --mm-feature-transport= --mm-global-cache-backend=
        --mm-hasher-algorithm= --mm-io-worker-num= --mm-ipc-gpu-memory-gb= --mm-max-concurrent-calls=
        --mm-per-request-timeout= --mm-preprocess-cache-size-mb= --mm-process-config= --mm-processor-cache-gb=
        --mm-processor-cache-type= --mm-processor-device= --mm-processor-kwargs= --mm-processor-worker-num=
        --mm-shm-cache-buffer-name= --mm-shm-cache-max-object-size-mb= --mm-tensor-ipc= --mm-tensor-refs-config=
        --skip-mm-profiling --trust-mm-content-hashes --trust-request-mm-kwargs --video-pruning-method=
        --video-pruning-rate=
    """,
    "Coppice runs no code from a checkpoint": "--code-revision= --model-impl= --trust-remote-code",
    "each rank reads its own share from the safetensors files, and a start always warms up": """
        --allow-deprecated-quantization --checkpoint-engine-wait-weights-before-ready --checkpoint-prepare-on-startup
        --config-format= --custom-weight-loader=... --delete-ckpt-after-loading --enable-draft-weights-cpu-backup
        --enable-weights-cpu-backup --ignore-patterns= --max-parallel-loading-workers= --model-checksum=
        --model-loader-extra-config= --modelexpress-config= --pt-load-map-location= --release-weight-page-cache
        --remote-instance-weight-loader-seed-instance-ip= --remote-instance-weight-loader-seed-instance-service-port=
        --remote-instance-weight-loader-send-weights-group-ports=...
        --remote-instance-weight-loader-start-seed-via-transfer-engine --safetensors-load-strategy=
        --safetensors-prefetch-num-threads= --shuffle-safetensors-files --skip-server-warmup --startup-weight-load-mode=
        --tokenizer-mode= --warmups= --weight-cache-mode= --weight-cache-socket= --weight-cache-timeout=
        --weight-cache-transport= --weight-loader-disable-mmap --weight-loader-drop-cache-after-load
        --weight-loader-prefetch-checkpoints --weight-loader-prefetch-num-threads= --weight-transfer-config=
        --weight-version=
    """,
    "/metrics is always on, and each request logs one line, with no text": """
        --aggregate-engine-logging --bucket-e2e-request-latency=... --bucket-inter-token-latency=...
        --bucket-time-to-first-token=... --collect-detailed-traces=... --crash-dump-folder= --cudagraph-metrics
        --custom-histogram-buckets= --debug-cuda-graph --debug-tensor-dump-inject= --debug-tensor-dump-input-file=
        --debug-tensor-dump-layers=... --debug-tensor-dump-output-folder= --decode-log-interval=
        --disable-access-log-for-endpoints= --disable-log-requests --disable-log-stats --disable-uvicorn-access-log
        --ec-events-config= --enable-expert-distribution-metrics --enable-forward-pass-metrics
        --enable-layerwise-nvtx-marker --enable-layerwise-nvtx-tracing --enable-log-deltas --enable-log-outputs
        --enable-log-requests --enable-logging-iteration-details --enable-metrics --enable-metrics-for-all-schedulers
        --enable-mfu-metrics --enable-nan-detection --enable-per-request-metrics --enable-profile-cuda-graph
        --enable-request-time-stats-logging --enable-server-load-tracking --enable-torch-compile-debug-mode
        --enable-trace --enable-trace-replay --export-metrics-to-file --export-metrics-to-file-dir=
        --extra-metric-labels= --forward-hooks=... --forward-pass-metrics-ipc-name= --forward-pass-metrics-worker-id=
        --generation-tokens-buckets=... --jit-monitor-mode= --jit-monitor-verbose --kv-cache-metrics
        --kv-cache-metrics-sample= --kv-canary-real-data= --kv-canary-sweep-interval= --kv-canary= --kv-events-config=
        --load-publish-endpoint= --load-snapshot-publish-interval= --log-config-file= --log-error-stack
        --log-level-http= --log-level= --log-requests --log-requests-format= --log-requests-level=
        --log-requests-target=... --log-schedule-decisions --logging-config= --max-log-len= --msprobe-dump-config=
        --otlp-service-name= --otlp-traces-endpoint= --per-request-spec-decode-metrics=
        --prefill-delayer-forward-passes-buckets=... --prefill-delayer-wait-seconds-buckets=... --profiler-config=
        --prompt-tokens-buckets=... --ray-workers-use-nsight --rl-quant-profile= --show-hidden-metrics-for-version=
        --show-time-cost --spec-trace-dir= --stat-loggers= --tokenizer-metrics-allowed-custom-labels=...
        --tokenizer-metrics-custom-labels-header= --trace-modules= --use-tqdm-on-load
        --uvicorn-access-log-exclude-prefixes=... --uvicorn-log-level=
    """,
    "the HTTP server has no such setting; usage always counts cached tokens": """
        --admin-api-key= --allow-credentials --allowed-headers=... --allowed-methods=... --api-server-count=
        --cohere-format= --detokenizer-worker-num= --disable-fastapi-docs --enable-cache-report
        --enable-force-include-usage --enable-http-worker-reuseport --enable-offline-docs --enable-prompt-tokens-details
        --enable-request-id-headers --enable-response-store --enable-streaming-session --enable-tokenizer-info-endpoint
        --endpoint-plugin-stop-timeout= --file-storage-path= --fingerprint-mode= --fingerprint-value=
        --h11-max-header-count= --h11-max-incomplete-event-size= --http2-initial-connection-window-size=
        --http2-max-concurrent-streams= --incremental-streaming-output --max-logprobs= --max-tokenize-tokens=
        --renderer-num-workers= --response-role= --return-input-ids --return-output-ids --return-tokens-as-token-ids
        --sse-keep-alive-interval= --stream-output --stream-response-default-include-usage --tokenizer-worker-num=
        --trust-request-chat-template -asc=
    """,
    "it tunes a part that Coppice does not have": """
        --additional-config= --boundary-reduction= --collect-tokens-histogram --custom-sigquit-handler=
        --disable-async-output-proc --disable-frontend-multiprocessing --enable-cumem-allocator
        --enable-elastic-expert-backup --enable-extensible-kv-cache --enable-hc-sp --enable-kv-cache-sharding
        --enable-memory-saver --enable-page-major-kv-layout --enable-precise-embedding-interpolation
        --enable-prompt-token-ids --enable-scattered-sconv --enable-shm-tensor-arena --enable-sleep-mode
        --enable-token-space-processor --enable-tp-lm-head-all-to-all --enable-unified-memory --enable-waterfill
        --engine-info-bootstrap-port= --fail-on-environ-validation --fuseep-mode= --gated-launch-port=
        --gc-freeze-on-idle-secs= --gc-threshold=... --gc-warning-threshold-secs= --mlx-enable-sampling
        --model-share-config= --mooncake-ib-device= --performance-mode= --rl-on-policy-target= --shutdown-timeout=
        --sleep-on-idle --sleep-preserve-parameter-names=... --soft-watchdog-timeout= --use-v2-block-manager
        --watchdog-config=
    """,
}

# Flags that would change what is served, by what to do instead. `--flag=VALUE` gives the value that asks for nothing.
REFUSED = {
    "use --tensor-parallel-size, within one node": """
        --attention-context-parallel-size --attn-cp-size=1 --cp-kv-cache-interleave-size --cp-kv-layout --cp-strategy
        --dcp-comm-backend --dcp-kv-cache-interleave-size --dcp-q-replicate --dcp-replicate-q-proj --dcp-size=1
        --decode-context-parallel-size=1 --dense-dwdp-size --dwdp-size --elastic-ep-join-mode
        --elastic-ep-join-rank-offset --enable-cp-decode-attn-tp --enable-cp-tp-group-sharing --enable-ep-weight-filter
        --enable-eplb --enable-expert-parallel --enable-nsa-prefill-context-parallel --enable-prefill-cp
        --ep-dispatch-algorithm --ep-join-mode --ep-join-rank-offset --ep-num-redundant-experts --ep-size=1 --ep=1
        --eplb-algorithm --eplb-config --eplb-min-rebalancing-utilization-threshold --eplb-rebalance-layers-per-chunk
        --eplb-rebalance-num-iterations --expert-balancedness-report-mode --expert-distribution-recorder-buffer-size
        --expert-distribution-recorder-mode --expert-parallel-size=1 --expert-placement-strategy --init-expert-location
        --kda-dwdp-size --lm-head-vp-size --max-ep-size --moe-dense-tp-size --nnodes=1 --node-rank=0
        --nsa-prefill-cp-mode --pipeline-parallel-size=1 --pp-async-batch-depth --pp-max-micro-batch-size
        --pp-microbatch-min-tokens --pp-size=1 --prefill-context-parallel-size=1 --shared-experts-dwdp-size
        --shared-experts-tp-size -dcp=1 -ep -n=1 -pcp=1 -pp=1 -r=0
    """,
    "set the Router's num_replicas in cluster.yaml": """
        --attention-data-parallel-size --attn-dp-size=1 --data-parallel-address --data-parallel-backend
        --data-parallel-coordinator-startup-timeout-seconds --data-parallel-external-lb --data-parallel-hybrid-lb
        --data-parallel-multi-port-external-lb --data-parallel-rank --data-parallel-rpc-port --data-parallel-size-local
        --data-parallel-size=1 --data-parallel-start-rank --data-parallel-supervisor-port
        --disable-nccl-for-dp-synchronization --dp-size=1 --dp-supervisor-probe-failure-threshold
        --dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s --dp-sync-interval --dp=1 --elastic-ep-backend
        --elastic-ep-initial-size --elastic-ep-max-dp-size --elastic-ep-retiree-lifecycle --elastic-ep-reuse-cuda-graph
        --elastic-ep-scale-timeout --enable-dp-attention --enable-dp-attention-local-control-broadcast
        --enable-dp-lm-head --enable-elastic-ep --enable-fault-tolerance --fault-tolerance-config --load-balance-method
        --moe-data-parallel-size --moe-dp-size=1 -dp=1 -dpa -dpb -dpe -dph -dpl -dpm -dpn -dpp -dpr
    """,
    "a replica does both prefill and decoding; leave it out": """
        --decoupled-spec-bind-endpoint --decoupled-spec-connect-endpoints --decoupled-spec-rank --decoupled-spec-role
        --disaggregation-bootstrap-port --disaggregation-decode-allocation-policy --disaggregation-decode-dp
        --disaggregation-decode-enable-offload-kvcache --disaggregation-decode-enable-radix-cache
        --disaggregation-decode-extra-slots --disaggregation-decode-first-token-stream
        --disaggregation-decode-host-receive-threshold --disaggregation-decode-polling-interval
        --disaggregation-decode-radix-cache-prompt-only --disaggregation-decode-retraction-backup
        --disaggregation-decode-tp --disaggregation-enable-kv-checksum --disaggregation-ib-device
        --disaggregation-max-top-logprobs-num --disaggregation-mode=null --disaggregation-prefill-pp
        --disaggregation-transfer-backend --ec-manager-config --ec-transfer-config --enable-adaptive-dispatch-to-encoder
        --enable-pd-role-switch --enable-pdmux --enable-scale-out --encoder-bootstrap-port --encoder-only
        --encoder-register-urls --encoder-transfer-backend --encoder-urls --kv-transfer-config --language-only
        --mm-encoder-only --num-reserved-decode-tokens --optimistic-prefill-attempts --pdmux-config-path --sm-group-num
        --tokens-only
    """,
    "set CUDA_VISIBLE_DEVICES": "--base-gpu-id=0 --device-ids --gpu-id-step=1",
    "for more room, use --quantization fp8 or --tensor-parallel-size": """
        --cpu-offload-gb=0 --cpu-offload-params --enable-paged-experts --kt-cpuinfer --kt-max-deferred-experts-per-token
        --kt-method --kt-num-gpu-experts --kt-threadpool-count --kt-weight-path --offload-backend --offload-group-size
        --offload-mode --offload-num-in-group --offload-params --offload-prefetch-step --paged-experts-enable-disk
        --paged-experts-host-memory-gb --paged-experts-num-resident --ple-offload-backend --ple-offload-dir
        --ple-offload-embedding
    """,
    "give a quantised checkpoint, or use --quantization fp8": """
        --modelopt-checkpoint-restore-path --modelopt-checkpoint-save-path --modelopt-export-path --modelopt-quant
        --quantization-config --quantization-param-path --quantize-and-serve --torchao-config
    """,
    "use a DFlash drafter with --drafter; its trees also copy from the request's own text": """
        --enable-multi-layer-eagle --speculative-ngram-branch-length --speculative-ngram-capacity
        --speculative-ngram-external-corpus-max-tokens --speculative-ngram-external-corpus-path
        --speculative-ngram-external-sam-budget --speculative-ngram-match-type --speculative-ngram-max-bfs-breadth
        --speculative-ngram-max-match-window-size --speculative-ngram-max-trie-depth --speculative-ngram-min-bfs-breadth
        --speculative-ngram-min-match-window-size
    """,
    "use --override-generation-config": "--generation-config=auto --sampling-defaults=model",
    """use --hf-overrides '{"rope_parameters": {...}}'""": "--rope-scaling --rope-theta",
    "use --num-gpu-blocks-override, in pages of 64 tokens": "--max-total-tokens",
    "set HF_HUB_CACHE": "--download-dir",
    "set HF_TOKEN": "--hf-token",
    "put the config in the model's folder, or use --chat-template or --tokenizer ID@REVISION": """
        --completion-template --decrypted-config-file --decrypted-draft-config-file --hf-chat-template-name
        --hf-config-path --skip-tokenizer-init --tokenizer-revision
    """,
    "merge the adapter into the model": """
        --default-mm-loras --device-lora-eviction-policy --enable-lora --enable-lora-embedding-modules
        --enable-lora-overlap-loading --enable-mixed-moe-lora-format --enable-moe-shared-loras --enable-prompt-adapter
        --enable-tower-connector-lora --experts-shared-outer-loras --fully-sharded-loras --lora-backend
        --lora-drain-wait-threshold --lora-dtype --lora-eviction-policy --lora-modules --lora-paths
        --lora-split-k-reduction --lora-strict-loading --lora-target-modules --lora-use-virtual-experts --max-cpu-loras
        --max-device-loras --max-expert-lora-rank --max-host-loras --max-loaded-loras --max-lora-chunk-size
        --max-lora-cls-labels --max-lora-rank --max-loras-per-batch --max-loras --specialize-active-lora --uno-lora-path
    """,
    "Coppice serves plain HTTP at /, so put a reverse proxy in front": """
        --enable-http2 --enable-ssl-refresh --fastapi-root-path --grpc --grpc-mode --grpc-port
        --grpc-response-timeout-secs --grpc-worker-threads --headless --headless-client-handshake-address --middleware
        --root-path --sidecar-args --sidecar --ssl-ca-certs --ssl-cert-reqs --ssl-certfile --ssl-ciphers
        --ssl-keyfile-password --ssl-keyfile --uds
    """,
    "Coppice only generates text, from text and images": """
        --asr-max-buffer-seconds --asr-max-concurrent-sessions --aux-hidden-state-capture --aux-output-config
        --convert=none --diffusion-config --disable-normalize-embedding --dllm-algorithm-config --dllm-algorithm
        --dllm-fdfo --enable-flash-late-interaction --enable-mis --enable-mm-embeds --enable-prompt-embeds
        --enable-return-aux-hidden-states --enable-return-hidden-states --enable-return-indexer-topk
        --enable-return-routed-experts --io-processor-plugin --is-embedding --multi-item-scoring-delimiter
        --override-pooler-config --pooler-config --prefill-only-disable-kv-cache --return-aux-hidden-state-layer-ids
        --return-hidden-states-mode --return-sampling-mask --runner=generate --sampling-mask-max-tokens --task=generate
        -dc
    """,
    "it changes the prompt or the output in a way that Coppice does not; leave it out": """
        --allow-auto-truncate --disable-sliding-window --ds-channel-config-path --ds-heavy-channel-num
        --ds-heavy-channel-type --ds-heavy-token-num --ds-sparse-decode-threshold --enable-custom-logit-processor
        --enable-double-sparsity --enable-hi-engram --enable-hisparse --enable-watermark --engram-config
        --hi-engram-config --hierarchical-sparse-attention-extra-config --hisparse-config --inkling2-loop-num-passes
        --inkling2-loop-share-cache --inkling2-tool-call-author-name-mode --logits-processor-pattern --logits-processors
        --logprobs-mode=raw_logprobs --masked-token-ids --model-class-overrides --reasoning-effort-map
        --speculative-accept-threshold-acc=1.0 --speculative-accept-threshold-single=1.0 --tool-server
        --training-free-loop --watermark-algorithm --watermark-config --watermark-context-history-size
        --watermark-context-window --watermark-default-enabled --watermark-enforce-all --watermark-key-b --watermark-key
        --watermark-keys --watermark-max-probability --watermark-mixing-probability --watermark-ngram-len
        --watermark-num-candidates --watermark-skip-first-ngram-calls
    """,
    "put the settings in the args of cluster.yaml, and run `coppice deploy cluster.yaml`": "--config",
}
