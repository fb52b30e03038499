# The ports of the rendezvous and the ranks have no authentication, so they must not be reachable
# from outside. NCCL picks its ports at run time, so they cannot be listed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-job
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: lockstep-job}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: lockstep-job}
    - ports:
        - {port: 8000}
