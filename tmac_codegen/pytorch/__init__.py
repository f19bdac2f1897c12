"""Our kernels in PyTorch models. Importing this registers the operators, and our method with `from_pretrained`."""

from importlib.util import find_spec

from ..runtime.errors import TmacError

try:
    from .loading import from_pretrained
    from .swapping import load_state_dict, swap_linear_layers

    if find_spec("transformers"):
        from . import pretrained  # noqa: F401
except ImportError as error:
    raise TmacError(
        f'PyTorch or transformers is missing or too old ({error}): run `pip install ".[torch]"` in the checkout'
    ) from None

__all__ = ["from_pretrained", "load_state_dict", "swap_linear_layers"]
