"""The formats in which the model families write tool calls."""

from lockstep.frontend.tools.base import ToolFormat
from lockstep.frontend.tools.deepseek import DeepSeek
from lockstep.frontend.tools.dsml import Dsml
from lockstep.frontend.tools.glm import Glm
from lockstep.frontend.tools.granite import Granite
from lockstep.frontend.tools.harmony import Harmony
from lockstep.frontend.tools.hermes import Hermes
from lockstep.frontend.tools.hunyuan import Hunyuan
from lockstep.frontend.tools.kimi import Kimi
from lockstep.frontend.tools.llama import Llama
from lockstep.frontend.tools.minimax import MiniMax
from lockstep.frontend.tools.mistral import Mistral
from lockstep.frontend.tools.nemotron import Nemotron
from lockstep.frontend.tools.qwen_coder import QwenCoder

# The keys are the choices of --tool-call-parser. A template gets the first format that it writes,
# so one stands before any that is a part of it.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "granite": Granite(),
    "hy_v3": Hunyuan(3),
    "hy_v4": Hunyuan(4),
    "glm45": Glm(separator="\n"),
    "glm47": Glm(separator=""),
    "hermes": Hermes(),
    "qwen3_coder": QwenCoder(),
    "deepseek_v3": DeepSeek(fenced=True),
    "deepseek_v31": DeepSeek(fenced=False),
    "deepseek_v32": Dsml("function_calls"),
    "deepseek_v4": Dsml("tool_calls"),
    "kimi_k2": Kimi(),
    "llama3_json": Llama(),
    "minimax_m2": MiniMax(),
    "mistral": Mistral(7),
    "mistral_v11": Mistral(11),
    "mistral_v13": Mistral(13),
    "nemotron_json": Nemotron(),
    "openai": Harmony(),
}
# Where neither --tool-call-parser nor the chat template decides, a `model_type` gets its format
# here, or else the most common one.
COMMON_TOOL_FORMAT = "hermes"
DEFAULT_TOOL_FORMATS = {
    "deepseek_v3": "deepseek_v3",
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "glm4_moe": "glm45",
    "glm4_moe_lite": "glm47",
    "glm5_next": "glm47",
    "glm5_next_text": "glm47",
    "glm_moe_dsa": "glm47",
    "gpt_oss": "openai",
    "granite": "granite",
    "granitemoe": "granite",
    "hy_v3": "hy_v3",
    "hy_v4": "hy_v4",
    "kimi_k2": "kimi_k2",
    "kimi_k25": "kimi_k2",
    "kimi_linear": "kimi_k2",
    "mimo_v2_flash": "qwen3_coder",
    "minimax_m2": "minimax_m2",
    "mistral": "mistral",
    "mistral4": "mistral_v13",
    "mixtral": "mistral",
    "nemotron_h": "qwen3_coder",
    "qwen3_5": "qwen3_coder",
    "qwen3_5_moe": "qwen3_coder",
    "qwen3_5_moe_text": "qwen3_coder",
    "qwen3_5_text": "qwen3_coder",
}
