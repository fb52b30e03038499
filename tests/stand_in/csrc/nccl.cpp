// NCCL, which moves nothing but checks its buffers. With STAND_IN_NCCL_ERROR it fails to set up.
#include <cstring>

#include "card.h"

enum Result { SUCCESS = 0, UNHANDLED_CUDA_ERROR = 1, INVALID_ARGUMENT = 4 };
constexpr int TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // By ncclDataType_t.

struct UniqueId {
    char bytes[128];
};

struct Communicator {
    int ranks, rank;
    void* buffers = nullptr;
};

static const char* variable(const char* name) { return getenv(name) ? getenv(name) : ""; }

static Result give(int* result, int value) {
    *result = value;
    return SUCCESS;
}

SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommFinalize)

API int ncclCommDestroy(Communicator* comm) { return cudaFree(comm->buffers); }
API int ncclCommAbort(Communicator* comm) { return ncclCommDestroy(comm); }
API Result ncclCommGetAsyncError(Communicator*, int* error) { return give(error, SUCCESS); }
API Result ncclCommCount(Communicator* comm, int* count) { return give(count, comm->ranks); }
API Result ncclCommUserRank(Communicator* comm, int* rank) { return give(rank, comm->rank); }
API const char* ncclGetLastError(Communicator*) { return variable("STAND_IN_NCCL_ERROR"); }

API Result ncclGetUniqueId(UniqueId* id) {
    memset(id, 1, sizeof *id);
    return SUCCESS;
}

API Result ncclCommInitRankConfig(Communicator** comm, int ranks, UniqueId, int rank, void*) {
    if (*ncclGetLastError(nullptr)) return UNHANDLED_CUDA_ERROR;
    fprintf(stderr, "NCCL starts with NCCL_SOCKET_IFNAME=%s and NCCL_GRAPH_REGISTER=%s\n",
            variable("NCCL_SOCKET_IFNAME"), variable("NCCL_GRAPH_REGISTER"));
    *comm = new Communicator{ranks, rank};
    return SUCCESS;
}

// `part` is this rank's part of `whole`. It may lie inside it only at the rank's own place.
static Result collective(const string& name, Communicator* comm, char* part, char* whole,
                         size_t part_bytes, int parts, void* stream) {
    LOCKED;
    // Like NCCL, it connects and allocates at the first collective.
    if (!comm->buffers && cudaMalloc(&comm->buffers, setting("NCCL_MIB") * MIB))
        return UNHANDLED_CUDA_ERROR;
    const Allocations& device = card().device;
    char* end = whole + parts * part_bytes;
    const bool is_misplaced =
        whole <= part && part < end && part != whole + comm->rank % parts * part_bytes;
    if (!device.hold(part) || !device.hold(whole) || !device.hold(end - 1) || is_misplaced) {
        refuse("the buffers of " + name);
        return INVALID_ARGUMENT;
    }
    const string work = "nccl " + name + " " + to_string(parts * part_bytes);
    return enqueue(stream, work) ? UNHANDLED_CUDA_ERROR : SUCCESS;
}

API Result ncclAllReduce(char* from, char* to, size_t count, int type, int, Communicator* comm,
                         void* stream) {
    return collective("all_reduce", comm, from, to, count * TYPE_BYTES[type], 1, stream);
}

API Result ncclAllGather(char* from, char* to, size_t count, int type, Communicator* comm,
                         void* stream) {
    return collective("all_gather", comm, from, to, count * TYPE_BYTES[type], comm->ranks, stream);
}

// An all-to-all is a group of these. One of them may have no values.
API Result ncclSend(char* from, size_t count, int type, int, Communicator* comm, void* stream) {
    return count ? collective("send", comm, from, from, count * TYPE_BYTES[type], 1, stream) : SUCCESS;
}

API Result ncclRecv(char* to, size_t count, int type, int, Communicator* comm, void* stream) {
    return count ? collective("receive", comm, to, to, count * TYPE_BYTES[type], 1, stream) : SUCCESS;
}

API Result ncclAlltoAll(char* from, char* to, size_t count, int type, Communicator* comm,
                        void* stream) {
    const size_t bytes = comm->ranks * count * TYPE_BYTES[type];
    return collective("all_to_all", comm, from, to, bytes, 1, stream);
}

API Result ncclReduceScatter(char* from, char* to, size_t count, int type, int, Communicator* comm,
                             void* stream) {
    const size_t bytes = count * TYPE_BYTES[type];
    return collective("reduce_scatter", comm, to, from, bytes, comm->ranks, stream);
}
