"""Works out how much attention a step's prompts may take, so that it ends within its timeout."""

from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.units import FLOAT32_BYTES

# Assumed speeds of attention, in operations each second. They are low on purpose: a short chunk
# costs a little throughput, but a long one ends the server.
CPU_FLOPS = 10e9
GPU_FLOPS = 5e12
TENSOR_CORE_FLOPS = 50e12  # For the Triton kernels in bfloat16.
# The rest of the timeout is for the matrix products, the collectives and the decoding rows.
TIMEOUT_SHARE = 1 / 3


def attention_budget(inputs: PlanInputs) -> int | None:
    """Return the value for `SchedulerConfig.attention_budget`."""
    model = inputs.model
    # The timeout applies to each layer on a CPU, and to the whole step on a GPU.
    if inputs.on_cpu:
        cost, speed = model.footprint.layer_attention_flops, CPU_FLOPS
    else:
        tensor_cores = model.back_end == "triton" and model.itemsize < FLOAT32_BYTES
        cost = model.footprint.attention_flops
        speed = TENSOR_CORE_FLOPS if tensor_cores else GPU_FLOPS
    return int(inputs.options.step_timeout * TIMEOUT_SHARE * speed / cost) if cost else None
