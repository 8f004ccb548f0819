# The agent, Prometheus, Alertmanager and Grafana on one host. docs/deployment.md lists the secrets.
name: kvwatch

services:
  kvwatch:
    build: {context: ../.., dockerfile: deploy/docker/agent.Dockerfile}
    command: [run, --config, /etc/kvwatch/config.yaml]
    restart: unless-stopped
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:19710:19710"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    secrets: [kvwatch-admin-token, kvwatch-disable-token]
    volumes:
      - ./config.yaml:/etc/kvwatch/config.yaml:ro
      # The engines' KVWATCH_DIR. Docker would make a missing one root's, and the agent could not write.
      - type: bind
        source: ${KVWATCH_DIR:-/var/lib/kvwatch}
        target: /var/lib/kvwatch
        bind: {create_host_path: false}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../alerts/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    secrets: [kvwatch-disable-token, pagerduty-routing-key]
    volumes:
      - ../../alerts/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-admin-password
    ports: ["127.0.0.1:3000:3000"]
    secrets: [grafana-admin-password]
    volumes:
      - ../../dashboards/provisioning:/etc/grafana/provisioning:ro
      - ../../dashboards:/etc/grafana/kvwatch:ro
      - grafana:/var/lib/grafana

secrets:
  kvwatch-admin-token: {file: secrets/kvwatch-admin-token}
  kvwatch-disable-token: {file: secrets/kvwatch-disable-token}
  pagerduty-routing-key: {file: secrets/pagerduty-routing-key}
  grafana-admin-password: {file: secrets/grafana-admin-password}

volumes:
  prometheus:
  alertmanager:
  grafana:
