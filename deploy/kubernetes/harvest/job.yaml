# Each index is one part, with a private server in its pod. A pod that replaces another resumes
# after that one's last whole shard.
apiVersion: batch/v1
kind: Job
metadata:
  name: layertap-harvest
spec:
  completionMode: Indexed
  completions: 8 # the number of parts, which cannot change once one has started
  parallelism: 8 # how many run at once, which can
  backoffLimitPerIndex: 3
  podFailurePolicy:
    rules:
      # An eviction or a preemption is not the part's fault.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # A wrong flag, file or model would fail again.
      - action: FailJob
        onExitCodes:
          containerName: harvest
          operator: In
          values: [2, 3]
  template:
    metadata:
      labels:
        app.kubernetes.io/name: layertap-harvest
    spec:
      restartPolicy: Never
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
        - name: harvest
          image: layertap
          command: [layertap, harvest, --part=auto/N] # kustomization.yaml fills in N
          args:
            - /data/prompts.txt
            - --capture=layers.6.layer_output
            - --dtype=float16
            - --out=/data/acts
            # Name a commit, so that a part that starts later has the same weights.
            - --model=openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e
            - --threads=4
          env:
            - name: HF_HOME # shared, so that the model is downloaded once
              value: /data/huggingface
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: layertap-hub
                  key: token
                  optional: true
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
              nvidia.com/gpu: 1
            limits:
              memory: 32Gi # the server sizes its limits by it
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: tmp # for the private server's socket
              mountPath: /tmp
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: layertap-harvest
        - name: tmp
          emptyDir: {}
