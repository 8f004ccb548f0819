# All that the agents may do in the cluster, and only in this namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvwatch
# workload.yaml gives the token to the agent's container alone.
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvwatch
rules:
  # The latches, the roster and the questions. A role cannot be narrowed to a label, so this covers
  # every ConfigMap here; docs/deployment.md says how to give the fleet a namespace of its own.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvwatch
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvwatch}
subjects:
  - {kind: ServiceAccount, name: kvwatch}
