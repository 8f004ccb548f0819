apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvwatch
spec:
  selector:
    matchLabels:
      kvwatch: agent
  podMetricsEndpoints:
    - port: kvwatch
      interval: 15s
      relabelings:
        # KvwatchAgentDown goes by this job name.
        - {action: replace, targetLabel: job, replacement: kvwatch}
        - {action: replace, targetLabel: instance, sourceLabels: [namespace, pod], separator: /}
