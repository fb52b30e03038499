apiVersion: batch/v1
kind: Job
metadata:
  name: lockstep-job
spec:
  completionMode: Indexed
  completions: 2  # Both completions and parallelism must equal --nnodes.
  parallelism: 2
  backoffLimit: 1000  # A fault ends every pod, and each pod counts as one failure.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
        app.kubernetes.io/instance: lockstep-job
    spec:
      subdomain: lockstep-job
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
            - serve
            - $(MODEL)
            - --ranks=4  # One rank for each GPU, counting all hosts.
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=lockstep-job-0.lockstep-job
            - --master-port=29500
            - --port=8000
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
            - name: TRITON_CACHE_DIR  # Not in /cache, where all hosts would write the same files.
              value: /tmp/triton
            - name: NODE_NAME  # For the log, which outlasts a failed pod.
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: lockstep, key: hf-token, optional: true}
            - name: LOCKSTEP_API_KEY
              valueFrom:
                secretKeyRef: {name: lockstep, key: api-key}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          ports:
            - {name: http, containerPort: 8000}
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
          lifecycle:
            preStop:  # Wait until the Service has stopped sending requests here.
              sleep: {seconds: 5}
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
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: lockstep-job-cache}
        - name: shm  # NCCL needs shared memory.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {}
