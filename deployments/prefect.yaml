# Baguan's deployments, for your own Prefect server. docs/operations.md has the steps:
#   BAGUAN_CONFIG=/path/on/the/workers.yaml prefect deploy --all --prefect-file deployments/prefect.yaml
# Workers need Baguan installed; they fetch no code. `baguan serve` makes its deployments from this list too.
name: baguan
build: []
push: []
pull: []

definitions:
  common: &common
    name: default
    tags: [baguan]
    parameters: {config: "{{ $BAGUAN_CONFIG }}"}
  download: &download  # For a machine with internet and the keys.
    name: baguan
    work_queue_name: download
    job_variables:
      env:
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"  # The crash automation expects one within 90 s.
        DO_NOT_TRACK: "1"
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"
  train: &train  # For compute nodes, which need only the root and the server.
    <<: *download
    work_queue_name: train
  forecast: &forecast  # A queue of its own, so that a forecast does not wait behind a training.
    <<: *download
    work_queue_name: forecast

deployments:
  - {<<: *common, entrypoint: baguan.flows.deployed.pipeline, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.ingest, work_pool: *download}
  - {<<: *common, entrypoint: baguan.flows.deployed.statistics, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.superres, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.synthesis, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.pretrain, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.finetune, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.rollout, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.ensemble, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.downstream, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.evaluate, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.report, work_pool: *train}
  - {<<: *common, entrypoint: baguan.flows.deployed.forecast, work_pool: *forecast}
  - <<: *common
    entrypoint: baguan.flows.deployed.refresh
    work_pool: *download
    schedules: [{cron: "30 */6 * * *", timezone: UTC}]
