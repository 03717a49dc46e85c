"""Reads kernels' parameters from a cubin. CUDA itself would let a wrong argument through."""

import struct

_PREFIX = b".nv.info."
_SIZED, _PARAMETER = 4, 0x17  # a record's format, and its attribute


def parameter_sizes(image: bytes) -> dict[str, list[int] | None]:
    """For each kernel in a 64-bit ELF file, the bytes of its parameters. PTX gives nothing."""
    if not image.startswith(b"\x7fELF\x02"):
        return {}
    table, step, count, names = struct.unpack_from("<Q10xHHH", image, 0x28)
    sections = [struct.unpack_from("<I20xQQ", image, table + at * step) for at in range(count)]
    kernels = {}
    for name_at, start, length in sections:
        name_at += sections[names][1]
        name = image[name_at : image.index(0, name_at)]
        if name.startswith(_PREFIX):
            kernels[name.removeprefix(_PREFIX).decode()] = _sizes(image[start : start + length])
    return kernels


def _sizes(records: bytes) -> list[int] | None:
    """The records are not documented, so None stands for any that are not as expected."""
    sizes, at = {}, 0
    while at + 4 <= len(records):
        form, attribute, length = struct.unpack_from("<BBH", records, at)
        if (form, attribute, length) == (_SIZED, _PARAMETER, 12):
            _, number, _, flags = struct.unpack_from("<IHHI", records, at + 4)
            sizes[number] = flags >> 18
        at += 4 + length * (form == _SIZED)
    in_order = [sizes.get(number, 0) for number in range(len(sizes))]
    return in_order if in_order and all(in_order) else None
