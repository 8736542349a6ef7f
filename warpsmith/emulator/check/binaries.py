"""From a compiled binary back to the PTX that it was made of, and the registers that ptxas gave each kernel.

Libraries keep the DSL's binaries in caches of their own, so the PTX is kept on disk too, by the binary's hash.
"""

import contextlib
import ctypes
import hashlib
import io
import struct
import zlib
from pathlib import Path

from elftools.elf.elffile import ELFFile

from warpsmith.files import cache_folder, write_atomically

_ELF, _FATBIN = b"\x7fELF", struct.pack("<I", 0xBA55ED50)
_REGISTER_COUNT = 0x2F  # EIATTR_REGCOUNT
_remembered: dict[str, str] = {}


def image_at(address: int) -> bytes:
    """A cubin, the first cubin of a fatbin, or PTX."""
    magic = ctypes.string_at(address, 4)
    if magic == _ELF:
        programs, sections, *_, each, count, section_size, section_count = struct.unpack(
            "<QQIHHHHH", ctypes.string_at(address + 32, 30)
        )
        return ctypes.string_at(address, max(programs + each * count, sections + section_size * section_count))
    if magic != _FATBIN:
        return ctypes.string_at(address)
    header, size = struct.unpack("<6xHQ", ctypes.string_at(address, 16))
    entry, end = address + header, address + header + size
    while entry < end:
        header, payload = struct.unpack("<4xIQ", ctypes.string_at(entry, 16))
        if ctypes.string_at(entry + header, 4) == _ELF:
            return image_at(entry + header)
        entry += max(header + payload, 1)
    return _ELF


def image_in(data: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(data)
    return image_at(ctypes.addressof(buffer))


def is_cubin(image: bytes) -> bool:
    return image.startswith(_ELF)


def _path_of(cubin: bytes) -> Path:
    return cache_folder() / "ptx" / hashlib.sha256(cubin).hexdigest()


def remember(binary: bytes, ptx: str) -> None:
    path = _path_of(image_in(binary))
    _remembered[path.name] = ptx
    with contextlib.suppress(OSError):
        write_atomically(path, zlib.compress(ptx.encode(), 1), durable=False)


def ptx_of(cubin: bytes) -> str | None:
    path = _path_of(cubin)
    with contextlib.suppress(OSError, zlib.error):
        return _remembered.get(path.name) or zlib.decompress(path.read_bytes()).decode()
    return None


def registers_of(cubin: bytes) -> dict[str, int]:
    elf, registers = ELFFile(io.BytesIO(cubin)), {}
    symbols, info = elf.get_section_by_name(".symtab"), elf.get_section_by_name(".nv.info")
    data, at = info.data() if info else b"", 0
    while at < len(data):  # each attribute is a format, an id, and for format 4 the size of what follows
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        if attribute == _REGISTER_COUNT:
            symbol, count = struct.unpack_from("<II", data, at + 4)
            registers[symbols.get_symbol(symbol).name] = count
        at += 4 + size * (form == 4)
    return registers
