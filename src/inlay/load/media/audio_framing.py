"""Hold a WAV or Ogg file to the sizes that it states. Where they are wrong, FFmpeg reads less and raises no error."""

import os
import re
import zlib
from typing import BinaryIO

from inlay.errors import InputError

# A recorder that writes to a pipe cannot go back to its header, and states this much or more.
_UNKNOWN_SIZE = 0x7FFF0000
_UNKNOWN_64_BIT_SIZE = 2**62
_HEADER_SLACK = 64  # Some writers count the header among the bytes that follow it.
_PLACE_OF_64_BIT_SIZE = {b"RF64": 20, b"BW64": 20, b"riff": 16}
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_TAG = re.compile(rb"ID3[\x02-\x04]|APETAGEX")
_ID3V1_BYTES = 128
_OGG_HEADER_BYTES = 27
_OGG_LAST_PAGE_FLAG = 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def damaged(name: str, why: str) -> InputError:
    return InputError(f"{name} is truncated or damaged: {why}.", "copy it again, or save it anew in an editor")


def demuxer_options(file: BinaryIO, name: str) -> dict[str, str]:
    """The options with which FFmpeg reads all of the file's sound. A file that ends too early is refused."""
    size = file.seek(0, os.SEEK_END)
    kind = _read(file, 0, 4)
    if kind == b"RIFF" and _is_unfinished_wav(file, size, name):
        return {"ignore_length": "1"}
    if kind in _PLACE_OF_64_BIT_SIZE:
        stated = int.from_bytes(_read(file, _PLACE_OF_64_BIT_SIZE[kind], 8), "little")
        if size + _HEADER_SLACK < stated < _UNKNOWN_64_BIT_SIZE:
            raise damaged(name, f"it has {size:,} of its {stated:,} bytes")
    if kind == b"OggS":
        _check_ogg_pages(file, size, name)
    return {}


def _is_unfinished_wav(file: BinaryIO, size: int, name: str) -> bool:
    """Whether sound follows the end that the header states, as it does when a recorder was not stopped in order."""
    start = 12
    while len(header := _read(file, start, 8)) == 8:
        stated = int.from_bytes(header[4:], "little")
        end = start + 8 + stated
        start = end + stated % 2
        if header[:4] != b"data":
            continue
        if stated >= _UNKNOWN_SIZE and end > size:
            return False
        if end > size + _HEADER_SLACK:
            raise damaged(name, f"it has {size:,} of its {end:,} bytes")
        if _read(file, start, 4) == b"RIFF":
            raise InputError(f"{name} is several WAV files, one after another.", "join them in an editor")
        # A chunk of an odd size should be followed by a byte of padding, which some writers leave out.
        return not (_is_end_of_sound(file, start, size) or _is_end_of_sound(file, end, size))
    return False


def _is_end_of_sound(file: BinaryIO, start: int, size: int) -> bool:
    """Whether the file ends here, or goes on with a tag or another chunk."""
    header = _read(file, start, 8)
    if len(header) < 8 or _TAG.match(header):
        return True
    if header.startswith(b"TAG") and size - start == _ID3V1_BYTES:
        return True
    chunk_size = int.from_bytes(header[4:], "little")
    return bool(_CHUNK_NAME.match(header)) and start + chunk_size <= size


def _check_ogg_pages(file: BinaryIO, size: int, name: str) -> None:
    """FFmpeg passes over a page that is cut or fails its checksum, and one often holds a second of sound."""
    start = 0
    has_ended = False
    while start < size:
        header = _read(file, start, _OGG_HEADER_BYTES)
        if has_ended and not header.startswith(b"OggS"):  # Some programs put a tag after the last page.
            return
        # The header's last byte counts the segments, and a byte with the size of each comes next.
        sizes = file.read(header[-1])
        page = header + sizes + file.read(sum(sizes))
        if len(page) < _OGG_HEADER_BYTES + header[-1] + sum(sizes):
            raise damaged(name, "it ends in the middle of a page")
        stated_checksum = page[22:26]
        without_checksum = page[:22] + bytes(4) + page[26:]
        if _ogg_checksum(without_checksum) != stated_checksum:
            raise damaged(name, f"the page at byte {start:,} fails its checksum")
        has_ended = bool(header[5] & _OGG_LAST_PAGE_FLAG)
        start += len(page)


def _ogg_checksum(page: bytes) -> bytes:
    """It is zlib's CRC with the order of all bits reversed, and without zlib's inversions before and after."""
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big").translate(_REVERSED_BITS)


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)
