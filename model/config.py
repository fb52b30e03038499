"""The frozen, typed config that a model is built from. Each family subclasses it.

transformers parses config.json once, because it knows each key's default and older spellings.
Every field of the dataclass is then filled from the key of the same name, and checked against its
type. A field can instead be annotated with another `Key`, or as `Computed`. Checks on the values
go in `__post_init__`, so a config that exists can be served. A field with `init=False` is not read.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args, get_origin

import msgspec
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lockstep.model.config_values import BadValueError, check_field, checked, values_checked
from lockstep.model.errors import ConfigError
from lockstep.model.kernels.types import Rotary
from lockstep.model.quantization.containers import read_quantization_config
from lockstep.model.quantization.schemes import QuantizationConfig

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# The spellings of the number of MTP modules.
MTP_KEYS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")
# A dense MLP is cut into at most this many slices, which the ranks share as if they were experts.
MAX_MLP_SLICES = 8
SLICE_ALIGNMENT = 128  # Every weight format's groups of scales divide this.


def family_name(stored: dict[str, Any]) -> Any:
    """Return a config's `model_type`, or its language model's if it can hold more than one kind."""
    if stored.get("model_type") == "mistral3" and isinstance(stored.get("text_config"), dict):
        return stored["text_config"].get("model_type", "mistral")
    return stored.get("model_type")


class ConfigSource:
    """config.json as transformers parses it. It exists only while a typed config is being read.

    Keys are those of the language model, which a multimodal checkpoint nests in `text_config`.
    """

    def __init__(self, folder: Path, stored: dict[str, Any], parse_as: str | None = None) -> None:
        self.folder = folder
        self.stored = stored  # The file's own JSON, without defaults.
        if parse_as:
            self._outer = AutoConfig.for_model(**deepcopy(stored) | {"model_type": parse_as})
        else:
            self._outer = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self._text = self._outer.get_text_config()

    def __getitem__(self, key: str) -> Any:
        return checked(key, getattr(self._text, key))

    def get(self, key: str) -> Any:
        """Return the value of a key, or None if it is absent."""
        return checked(key, getattr(self._text, key, None))

    def get_outer(self, key: str) -> Any:
        """Like `get`, for a key that stands at the top level even in a multimodal checkpoint."""
        return getattr(self._outer, key, None)

    def head_dim(self) -> int:
        return int(self.get("head_dim") or self["hidden_size"] // self["num_attention_heads"])

    def check_rope_types(self) -> None:
        rope = self.get("rope_parameters") or {}
        for parameters in [rope] if "rope_type" in rope else rope.values():
            if (rope_type := parameters["rope_type"]) not in ROPE_TYPES:
                raise ConfigError(f"has rope_type {rope_type!r}, which is not supported.")

    def rope(self, label: str | None = None, head_dim: int | None = None) -> Rotary:
        """Compute RoPE's frequencies. `label` picks a set of parameters, if there are several."""
        parameters = self["rope_parameters"][label] if label else self["rope_parameters"]
        if (rope_type := parameters["rope_type"]) != "default":
            frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope_type](self._text, layer_type=label)
            return Rotary(tuple(frequencies.tolist()), float(magnitude))
        dim = int((head_dim or self.head_dim()) * parameters.get("partial_rotary_factor", 1.0))
        powers = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        return Rotary(tuple((1.0 / parameters["rope_theta"] ** powers).tolist()))


class Key(NamedTuple):
    """Annotates a field that config.json has under another name."""

    name: str


class Computed(NamedTuple):
    """Annotates a field that is not simply the value of one key."""

    read: Callable[[ConfigSource], Any]


def _quantization(source: ConfigSource) -> QuantizationConfig | None:
    return read_quantization_config(source.folder, source.stored)


def _attention_bias(source: ConfigSource) -> bool:
    return bool(source.get("attention_bias"))


def _tied(source: ConfigSource) -> bool:
    return bool(source.get_outer("tie_word_embeddings"))


def _dtype(source: ConfigSource) -> Any:
    return source.get("dtype") or source.get_outer("dtype")


def _layer_types(source: ConfigSource) -> tuple[str, ...]:
    return tuple(source.get("layer_types") or ())


def _announces_mtp(source: ConfigSource) -> bool:
    return any(source.get(key) for key in MTP_KEYS)


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """What `Loader` needs to know of any model, a draft model included."""

    # Keys for which the layers implement only one value. Any other value is refused.
    required_values: ClassVar[dict[str, object]] = {}
    # Sizes that are 0 in this family, although no other's may be.
    zero_keys: ClassVar[tuple[str, ...]] = ()
    # An RMS norm scales by its stored weight plus this.
    norm_offset: ClassVar[float] = 0.0
    # For a `model_type` that transformers does not know, the one whose config has the same keys.
    parse_as: ClassVar[str | None] = None

    model_type: Annotated[str, Computed(lambda source: family_name(source.stored))]
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: Annotated[int, Computed(ConfigSource.head_dim)]
    attention_bias: Annotated[bool, Computed(_attention_bias)]
    rope: Annotated[Rotary, Computed(ConfigSource.rope)]
    rms_norm_eps: float
    tie_word_embeddings: Annotated[bool, Computed(_tied)]
    quantization_config: Annotated[QuantizationConfig | None, Computed(_quantization)]

    @classmethod
    def read(cls, folder: Path, stored: dict[str, Any]) -> Self:
        """Read and check the config.json in `folder`, whose JSON is `stored`."""
        with values_checked(stored, cls.zero_keys):
            return cls._read(folder, stored)

    @classmethod
    def _read(cls, folder: Path, stored: dict[str, Any]) -> Self:
        cls.check_stored(stored)
        source = ConfigSource(folder, stored, cls.parse_as)
        for key, required in ({"hidden_act": "silu"} | cls.required_values).items():
            found = source.get(key)
            if (tuple(found) if isinstance(found, list) else found) not in (None, required):
                raise ConfigError(f"has {key} {found!r}, which is not supported.")
        source.check_rope_types()
        return cls(**{f.name: _read_field(source, f.name, f.type) for f in fields(cls) if f.init})

    @classmethod
    def check_stored(cls, stored: dict[str, Any]) -> None:
        """Make the checks that need the file's own JSON, before transformers interprets it."""

    def __post_init__(self) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        check_divides("num_key_value_heads", kv_heads, "num_attention_heads", heads)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(TransformerConfig):
    """What shared code needs to know of the model that is served."""

    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")

    max_position_embeddings: int
    dtype: Annotated[torch.dtype | None, Computed(_dtype)]
    num_experts: int  # Routed experts in each MoE layer, or the slices of a dense model's MLP.
    num_experts_per_tok: int
    # Empty if the config does not list them.
    layer_types: Annotated[tuple[str, ...], Computed(_layer_types)]
    # A config may announce an MTP module that its checkpoint lacks, so tensor names overrule this.
    announces_mtp: Annotated[bool, Computed(_announces_mtp)]

    def __post_init__(self) -> None:
        if not 1 <= self.num_experts_per_tok <= (eligible := self.num_eligible_experts()):
            raise ConfigError(f"routes to {self.num_experts_per_tok} of {eligible} experts.")
        if unknown := set(self.layer_types) - set(self.supported_layer_types):
            raise ConfigError(f"has layers of type {min(unknown)!r}, which is not supported.")
        super().__post_init__()

    def num_eligible_experts(self) -> int:
        """Return the number of experts from which a token's top k are chosen."""
        return self.num_experts


def mlp_slice_size(intermediate_size: int) -> int:
    """Return the size of a dense MLP's slices. The last one is padded to it with zeros.

    It depends on the model alone, so the sum of the slices has the same bits on any ranks.
    """
    return -(-intermediate_size // (MAX_MLP_SLICES * SLICE_ALIGNMENT)) * SLICE_ALIGNMENT


def num_mlp_slices(intermediate_size: int) -> int:
    return -(-intermediate_size // mlp_slice_size(intermediate_size))


def count_slices(source: ConfigSource) -> int:
    """Return the number of slices of an MLP whose size is the config's `intermediate_size`."""
    return num_mlp_slices(_read_field(source, "intermediate_size", int))


def slices_if(is_dense: Callable[[ConfigSource], bool], size_key: str, key: str) -> Computed:
    """Annotate a number of experts that is under `key`, unless the model is dense.

    It is then the number of slices of an MLP whose intermediate size is under `size_key`.
    """

    def read(source: ConfigSource) -> Any:
        if is_dense(source):
            return num_mlp_slices(_read_field(source, size_key, int))
        return _read_field(source, key, int)

    return Computed(read)


def check_at_most(key: str, value: int, maximum: int) -> None:
    if not 1 <= value <= maximum:
        raise ConfigError(f"has {key} {value}, but 1 to {maximum} are supported.")


def check_divides(key: str, value: int, other_key: str, other: int) -> None:
    if min(value, other) < 1 or other % value:
        raise ConfigError(f"has {key} {value}, which must divide {other_key}.")


def _read_field(source: ConfigSource, key: str, annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        annotation, marker = get_args(annotation)
        if isinstance(marker, Computed):
            return marker.read(source)
        key = marker.name
    if annotation is bool:
        return bool(source[key])  # transformers takes null for false.
    try:
        value = msgspec.convert(source[key], annotation)
    except msgspec.ValidationError as error:
        raise BadValueError(f"has {key} {source[key]!r}, which is not valid: {error}.") from None
    check_field(key, value)
    return value
