# This headless Service gives each pod a DNS name. It includes pods that are not ready, because none
# becomes ready until they have found each other.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-job
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: lockstep-job
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep-job-api
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
spec:
  selector:
    app.kubernetes.io/instance: lockstep-job
    batch.kubernetes.io/job-completion-index: "0"
  ports:
    - {name: http, port: 8000, targetPort: http}
