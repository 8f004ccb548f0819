listen: 0.0.0.0:19710
url: http://127.0.0.1:19710
# For the canary and the preflight checks:
# router: http://host.docker.internal:8000
credentials:
  - {name: on-call, role: admin, token: {file: /run/secrets/kvwatch-admin-token}}
  - {name: alertmanager, role: disable, token: {file: /run/secrets/kvwatch-disable-token}}
