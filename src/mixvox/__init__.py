"""A speech codec in which one model serves every bit rate, and a vector quantiser built on Gaussian mixtures.

The names in `__all__` are the public API, which docs/python.md, docs/packets.md and docs/vectors.md describe.
"""

from typing import TYPE_CHECKING

from mixvox.errors import DamagedError, MixvoxError
from mixvox.forking import import_before_fork

# Each public name is imported from its module on first use, so that `import mixvox` loads neither NumPy nor Numba.
_EXPORT_MODULES = {
    "Info": "container.file_info",
    "MixtureQuantizer": "quantizers.vectors",
    "Outcome": "corpus.task",
    "PacketDecoder": "packets.api",
    "PacketEncoder": "packets.api",
    "Reader": "container.reader",
    "Writer": "container.writer",
    "blocks": "container.reader",
    "decode": "container.reader",
    "decode_directory": "corpus.api",
    "encode": "container.writer",
    "encode_directory": "corpus.api",
    "info": "container.reader",
    "read": "container.reader",
    "verify_directory": "corpus.api",
    "write": "container.writer",
}
__all__ = [
    "DamagedError",
    "Info",
    "MixtureQuantizer",
    "MixvoxError",
    "Outcome",
    "PacketDecoder",
    "PacketEncoder",
    "Reader",
    "Writer",
    "blocks",
    "decode",
    "decode_directory",
    "encode",
    "encode_directory",
    "info",
    "read",
    "verify_directory",
    "write",
]

if TYPE_CHECKING:
    from mixvox.container.file_info import Info
    from mixvox.container.reader import Reader, blocks, decode, info, read
    from mixvox.container.writer import Writer, encode, write
    from mixvox.corpus.api import decode_directory, encode_directory, verify_directory
    from mixvox.corpus.task import Outcome
    from mixvox.packets.api import PacketDecoder, PacketEncoder
    from mixvox.quantizers.vectors import MixtureQuantizer
else:

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'mixvox' has no attribute '{name}'")
        globals()[name] = getattr(import_before_fork(f"mixvox.{_EXPORT_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
