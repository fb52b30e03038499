# The LeaderWorkerSet controller creates the headless Service, and sets the LWS_ variables.
# It must be 0.6.0 or later: earlier releases do not set LWS_WORKER_INDEX.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: lockstep-group
spec:
  replicas: 1
  startupPolicy: LeaderCreated  # The leader is not ready until its workers have joined.
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: lockstep
          app.kubernetes.io/instance: lockstep-group
      spec:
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
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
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
            persistentVolumeClaim: {claimName: lockstep-group-cache}
          - name: shm  # NCCL needs shared memory.
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
          - name: tmp
            emptyDir: {}
