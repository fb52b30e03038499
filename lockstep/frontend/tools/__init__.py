"""The formats in which the model families write tool calls."""

from lockstep.frontend.tools.base import ToolFormat
from lockstep.frontend.tools.deepseek import DeepSeek
from lockstep.frontend.tools.dsml import Dsml
from lockstep.frontend.tools.glm import Glm
from lockstep.frontend.tools.granite import Granite
from lockstep.frontend.tools.hermes import Hermes
from lockstep.frontend.tools.qwen_coder import QwenCoder

# The keys are the choices of --tool-call-parser.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "granite": Granite(),
    "glm45": Glm(separator="\n"),
    "glm47": Glm(separator=""),
    "hermes": Hermes(),
    "qwen3_coder": QwenCoder(),
    "deepseek_v3": DeepSeek(fenced=True),
    "deepseek_v31": DeepSeek(fenced=False),
    "deepseek_v4": Dsml(),
}
# Where neither --tool-call-parser nor the chat template decides, a `model_type` gets its format
# here, or else the most common one.
COMMON_TOOL_FORMAT = "hermes"
DEFAULT_TOOL_FORMATS = {
    "granitemoe": "granite",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "glm4_moe": "glm45",
    "qwen3_5_moe": "qwen3_coder",
    "qwen3_5_moe_text": "qwen3_coder",
}
