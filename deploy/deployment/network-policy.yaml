# The ports of the rendezvous and the ranks have no authentication, so they must not be reachable
# from outside. NCCL picks its ports at run time, so they cannot be listed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: lockstep}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
