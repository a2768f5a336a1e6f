# A StatefulSet, so that each replica keeps its downloads on any class of storage, and an update
# needs no spare GPU. The autoscaler sets the number of replicas.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: layertap
spec:
  serviceName: layertap
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: layertap
  template:
    metadata:
      labels:
        app.kubernetes.io/name: layertap
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      terminationGracePeriodSeconds: 330
      automountServiceAccountToken: false
      enableServiceLinks: false # their variables could be taken for the server's
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          image: layertap
          envFrom:
            - configMapRef:
                name: layertap
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: layertap-hub
                  key: token
                  optional: true
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9090
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
              nvidia.com/gpu: 1
            limits:
              memory: 32Gi # the server sizes its limits by it
              nvidia.com/gpu: 1
          # Health is NOT_SERVING until the model is downloaded and loaded, which may take an hour.
          # The other probes wait for this one.
          startupProbe:
            grpc:
              port: 50051
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            grpc:
              port: 50051
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            grpc:
              port: 50051
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /var/cache/layertap
            - name: tokens
              mountPath: /etc/layertap/tokens
              readOnly: true
      volumes:
        - name: tokens
          secret:
            secretName: layertap-tokens
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
