# An engine with the agent as its sidecar. Make one such StatefulSet for each role; they share the
# ConfigMap, the Secret and the Service. docs/deployment.md says what to set.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvwatch
data:
  config.yaml: |
    deployment: production
    listen: 0.0.0.0:19710
    url: http://kvwatch:19710
    # Other pods' agents reach it at the pod's address, so no NetworkPolicy may keep them from it.
    engines: [http://127.0.0.1:30000]
    credentials:
      - {name: on-call, role: admin, token: {file: ../secrets/admin-token}}
      - {name: viewer, role: read, token: {file: ../secrets/read-token}}
      - {name: alertmanager, role: disable, token: {file: ../secrets/disable-token}}
    pagerduty:
      routing_key: {file: ../secrets/pagerduty-routing-key}
    canary:
      key_file: /etc/kvwatch/secrets/canary-key
    fleet:
      # The pod's own cluster and namespace, with the role in rbac.yaml.
      kubernetes: {}
---
apiVersion: v1
kind: Service
metadata:
  name: kvwatch
spec:
  selector:
    kvwatch: agent
  # An agent answers while its engine is loading or has crashed.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 19710, targetPort: 19710}
---
apiVersion: v1
kind: Service
metadata:
  name: sglang
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: sglang
  ports:
    - {name: http, port: 30000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sglang
spec:
  serviceName: sglang
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: sglang
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sglang
        kvwatch: agent
    spec:
      serviceAccountName: kvwatch
      # Only the agent's container mounts the token. Whoever has it can enable a model.
      automountServiceAccountToken: false
      # The Service above would otherwise put KVWATCH_PORT and the like in every container.
      enableServiceLinks: false
      securityContext:
        # Engine and agent share the folder through this group, whichever user the engine is.
        fsGroup: 19710
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # A sidecar's probes and exits count toward the pod's readiness. So this one has no probe,
        # and `keep-running` restarts the agent inside it. KvwatchAgentDown watches it instead.
        - name: kvwatch
          restartPolicy: Always
          image: kvwatch
          command: [keep-running, kvwatch, run, --config, /etc/kvwatch/config/config.yaml]
          env:
            - {name: KVWATCH_DIR, value: /var/lib/kvwatch}
            # As in the engine, so that the canary disables nothing before the hooks have reported.
            - {name: KVWATCH_MODE, value: observe}
            # Shows the GPUs to NVML without allocating one.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: kvwatch, containerPort: 19710}
          resources:
            # No limits: a throttled agent disables late, and a killed container makes the pod unready.
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 19710
            runAsGroup: 19710
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvwatch-state, mountPath: /var/lib/kvwatch}
            - {name: kvwatch-config, mountPath: /etc/kvwatch/config, readOnly: true}
            - {name: kvwatch-secrets, mountPath: /etc/kvwatch/secrets, readOnly: true}
            - name: kvwatch-account
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
      containers:
        - name: sglang
          image: sglang-kvwatch
          command: [python3, -m, sglang.launch_server]
          args: [--model-path=MODEL, --host=0.0.0.0, --port=30000]
          env:
            - {name: KVWATCH_DIR, value: /var/lib/kvwatch}
            # Until `kvwatch mode` sets another.
            - {name: KVWATCH_MODE, value: observe}
          ports:
            - {name: http, containerPort: 30000}
          # The engine's own, which a disabled model still passes. The agent's /readyz would hold
          # back the very rollout that brings the fix.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 30
            periodSeconds: 30
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: kvwatch-state, mountPath: /var/lib/kvwatch}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: kvwatch-config
          configMap: {name: kvwatch}
        - name: kvwatch-secrets
          secret: {secretName: kvwatch, defaultMode: 288} # 0440
        - name: kvwatch-account
          projected:
            defaultMode: 288
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        - name: shared-memory
          emptyDir: {medium: Memory}
  # The findings and the unsent pages outlive the pod. The latch does so without this too.
  volumeClaimTemplates:
    - metadata:
        name: kvwatch-state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
