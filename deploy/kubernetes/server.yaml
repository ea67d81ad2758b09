apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorloft
  namespace: tensorloft
spec:
  replicas: 2
  # A new release migrates the store, so every old replica must have stopped before it starts.
  strategy: {type: Recreate}
  selector:
    matchLabels: &server
      app.kubernetes.io/name: tensorloft
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *server
    spec:
      serviceAccountName: tensorloft
      # The Service would otherwise set TENSORLOFT_PORT, which is one of the server's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *server
      containers:
        - name: server
          image: tensorloft:0.1.0
          command: [tensorloft, serve]
          envFrom:
            # TENSORLOFT_DATABASE, TENSORLOFT_BLOBS, TENSORLOFT_PUBLIC_URL and AWS_*.
            - secretRef: {name: tensorloft}
          env:
            - name: TENSORLOFT_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: TENSORLOFT_KUBERNETES_IMAGE, value: "tensorloft:0.1.0"}
            - {name: TENSORLOFT_KUBERNETES_NAMESPACE, value: tensorloft-boards}
            - {name: TENSORLOFT_LOG_FORMAT, value: json}
            - {name: TENSORLOFT_DRAIN_S, value: "5"}
            - {name: TENSORLOFT_GRACE_S, value: "20"}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 7071}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tensorloft
  namespace: tensorloft
spec:
  selector:
    app.kubernetes.io/name: tensorloft
    app.kubernetes.io/component: server
  ports:
    - {name: grpc, port: 7070, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 7071, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorloft
  namespace: tensorloft
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorloft
      app.kubernetes.io/component: server
