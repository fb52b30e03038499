apiVersion: batch/v1
kind: Job
metadata:
  name: lockstep-batch
spec:
  backoffLimit: 6  # Each attempt resumes from the results already written.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
        app.kubernetes.io/instance: lockstep-batch
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 330  # This must be longer than --shutdown-timeout.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lockstep
          image: lockstep
          command: [lockstep]
          args:
            - generate
            - --model=$(MODEL)
            - --ranks=2  # One rank for each GPU.
            - --input=/data/requests.jsonl
            - --output=/data/results.jsonl
            - --device=cuda  # Without a working GPU, fail instead of serving from the CPU.
            - --host=0.0.0.0
            - --probe-port=8001
            - --shutdown-timeout=300
            - --flight-dir=/cache/flights
            - --log-format=json
          env:
            - name: MODEL
              value: ibm-granite/granite-3.1-1b-a400m-instruct
            - name: HF_HOME
              value: /cache/huggingface
            - name: TRITON_CACHE_DIR  # Compiled kernels outlast the pod.
              value: /cache/triton
            - name: NODE_NAME  # For the log, which outlasts a failed pod.
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: lockstep, key: hf-token, optional: true}
            - name: LOCKSTEP_API_KEY  # Unused while the command is `generate`, which has no API.
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key, optional: true}
          ports:
            - {name: probes, containerPort: 8001}
          startupProbe:  # Allow two hours for the rendezvous, download and loading.
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            failureThreshold: 1440
          livenessProbe:
            httpGet: {path: /live, port: probes}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 2}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: lockstep-batch-cache}
        - name: shm  # NCCL needs shared memory.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {}
        - name: data
          persistentVolumeClaim: {claimName: lockstep-batch-data}
