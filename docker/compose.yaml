# IMAGERY=/data/scenes docker compose --file docker/compose.yaml up
# The services connect without TLS on the Compose network. Published ports bind to loopback only.
name: skysift

x-service: &service
  restart: unless-stopped
  stop_grace_period: 45s
  read_only: true
  cap_drop: [ALL]

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args:
    TORCH_INDEX: ${TORCH_INDEX:-}

# Mounted at its host path, so that `skysift add` accepts host paths.
x-imagery: &imagery
  type: bind
  source: ${IMAGERY:?set IMAGERY to the absolute path of the scenes}
  target: ${IMAGERY}
  read_only: true

services:
  inference:
    <<: *service
    build: {<<: *build, target: inference}
    command: serve inference --models /models --listen 0.0.0.0:8001 --metrics 0.0.0.0:9100 --insecure
    volumes: ["models:/models", "inference:/state"]
    tmpfs: [/tmp]

  selection:
    <<: *service
    build: {<<: *build, target: selection}
    command:
      [serve, selection, -w, /state, --imagery-root, "${IMAGERY}", --inference, "inference:8001",
       --listen, "0.0.0.0:8050", --metrics, "0.0.0.0:9100", --insecure]
    # The model repository is mounted for `skysift backup` and `prune`.
    volumes: ["workspace:/state", "models:/state/models", *imagery]
    tmpfs: [/tmp]
    ports: ["127.0.0.1:8050:8050"]

  trainer:
    <<: *service
    build: {<<: *build, target: trainer}
    command:
      [train, --watch, --task, "${TASK:-segment}", --server, "selection:8050", --models, /models,
       --metrics, "0.0.0.0:9100", --insecure]
    # Decoded training tiles can exceed memory, so TMPDIR is a volume and not a tmpfs.
    environment: {TMPDIR: /state}
    volumes: ["models:/models", "trainer:/state", *imagery]

  prometheus:
    image: prom/prometheus:v2.42.0
    restart: unless-stopped
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.2.0
    restart: unless-stopped
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/skysift.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/skysift.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/skysift.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  inference:
  models:
  prometheus:
  trainer:
  workspace:
