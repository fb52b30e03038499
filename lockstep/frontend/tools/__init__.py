"""Tool calls, as each family writes them."""

from lockstep.frontend.tools.format import Format
from lockstep.frontend.tools.glm import Glm
from lockstep.frontend.tools.granite import Granite

FORMATS: dict[str, Format] = {"granite": Granite(), "glm45": Glm()}
USUAL_FORMATS = {"granitemoe": "granite", "glm4_moe": "glm45"}
