"""A trainer that sends a checkpoint's tensors to a server, with torch.distributed and HTTP alone.

Arguments: the server's URL, its key, the checkpoint, and how to behave: "default" uses the default
group, "named" a group as trainers make it for SGLang, and "dies" exits half way.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from tests.support.processes import free_port

url, key, folder, behaviour = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
http = httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=60, trust_env=False)
pool, port, group = ThreadPoolExecutor(1), free_port(), None
size = http.get("/get_world_size").json()["world_size"] + 1
info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
info |= {"group_name": "update"} if behaviour == "named" else {}

joining = pool.submit(http.post, "/init_weight_transfer_engine", json={"init_info": info})
if behaviour == "named":
    store = dist.PrefixStore("update", dist.TCPStore("127.0.0.1", port, size, is_master=True))
    timeout = dist.default_pg_timeout
    group, _ = _new_process_group_helper(size, 0, [], "gloo", store, "update", timeout=timeout)
    _world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
else:
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=size)
joining.result().raise_for_status()

tensors = list(load_file(f"{folder}/model.safetensors").items())
http.post("/start_weight_update", json={"is_checkpoint_format": True}).raise_for_status()
for number, part in enumerate((tensors[::2], tensors[1::2])):
    update_info = {
        "names": [name for name, _ in part],
        "dtype_names": [str(tensor.dtype).split(".")[1] for _, tensor in part],
        "shapes": [tensor.shape for _, tensor in part],
    }
    receiving = pool.submit(http.post, "/update_weights", json={"update_info": update_info})
    for _, tensor in part:
        dist.broadcast(tensor, 0, group)
        if number and behaviour == "dies":
            os._exit(0)
    receiving.result().raise_for_status()
http.post("/finish_weight_update", json={"weight_version": behaviour}).raise_for_status()
os._exit(0)
