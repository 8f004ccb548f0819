apiVersion: 1
providers:
  - name: kvwatch
    folder: kvwatch
    folderUid: kvwatch
    type: file
    options:
      # Where the three JSON files of dashboards/ are.
      path: /etc/grafana/kvwatch
