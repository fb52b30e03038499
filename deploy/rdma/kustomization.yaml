# The LeaderWorkerSet, with NCCL over InfiniBand. docs/deploy.md says what the nodes need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../leader-worker-set
patches:
  - path: patch.yaml
    target: {kind: LeaderWorkerSet}
