# This is a JSON patch, because a merge would replace a custom resource's whole list of containers.
#
# It adds no IPC_LOCK capability, which has no effect in a container that does not run as root.
# The nodes' container runtime must lift the limit on locked memory instead.

# Use the name under which your RDMA device plugin lists its devices. "~1" stands for "/".
- op: add
  path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/resources/limits/rdma~1hca_shared_devices_a
  value: 1
# Without this, NCCL falls back to TCP when it finds no RDMA device, and the server is only slow.
- op: add
  path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/env/-
  value: {name: NCCL_NET, value: IB}
