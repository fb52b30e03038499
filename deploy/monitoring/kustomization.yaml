apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: lockstep-alerts
    files: [alerts.yaml]
  - name: lockstep-dashboard
    files: [lockstep.json=dashboard.json]
    options:
      labels: {grafana_dashboard: "1"}  # Grafana's sidecar looks for this label.
