# Set the two addresses and the two files under `receivers`. docs/monitoring.md explains the routes.
route:
  receiver: nobody
  group_by: [alertname, deployment, model, class, action, instance]
  routes:
    # Only a leak that the policy has already answered with a disable. Any other would turn the
    # modes observe and block into enforce.
    - matchers: ['alertname="KvwatchLeak"', 'effect="disabled"']
      receiver: kill-switch
      group_wait: 0s
      group_interval: 10s
      repeat_interval: 1m
      continue: true
    # The agent has paged for it.
    - matchers: ['alertname=~"Kvwatch.+"', 'pager="agent"']
      receiver: nobody
    - matchers: ['alertname="KvwatchWatchdog"']
      receiver: heartbeat
      group_wait: 0s
      group_interval: 1m
      repeat_interval: 1m
    - matchers: ['alertname="KvwatchLeak"']
      receiver: pagerduty
      group_wait: 0s
      group_interval: 1m
    - matchers: ['alertname=~"Kvwatch.+"']
      receiver: pagerduty

inhibit_rules:
  - source_matchers: ['alertname="KvwatchLeak"']
    target_matchers: ['alertname="KvwatchModelDisabled"']
    equal: [deployment, model]
  - source_matchers: ['alertname="KvwatchBlind"']
    target_matchers: ['alertname=~"KvwatchCanaryStale|KvwatchPartlyWatched"']
    equal: [deployment, model]

receivers:
  - name: nobody
  # Add your heartbeat service here, under webhook_configs.
  - name: heartbeat
  - name: kill-switch
    webhook_configs:
      # In a fleet, any one agent. Otherwise repeat this entry for each.
      - url: http://kvwatch:19710/v1/alertmanager/webhook
        send_resolved: false
        http_config:
          authorization:
            credentials_file: /run/secrets/kvwatch-disable-token
  - name: pagerduty
    pagerduty_configs:
      - url: https://events.pagerduty.com/v2/enqueue
        routing_key_file: /run/secrets/pagerduty-routing-key
        description: '{{ (index .Alerts 0).Annotations.summary }}'
        severity: '{{ .CommonLabels.severity }}'
        class: '{{ .CommonLabels.alertname }}'
        component: '{{ .CommonLabels.model }}'
        group: '{{ .CommonLabels.deployment }}'
        links:
          - href: '{{ (index .Alerts 0).Annotations.runbook_url }}'
            text: Runbook
