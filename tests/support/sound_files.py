"""Sound files with timestamps and tracks of a test's choosing."""

from fractions import Fraction

import av
import numpy as np

RATE = 48_000
CODECS = {".mp4": "aac", ".aac": "aac", ".mp3": "libmp3lame", ".flac": "flac", ".wav": "pcm_s16le", ".w64": "pcm_s16le"}


def write_tracks(path, *tracks, picture_seconds=0, codec=None, **options):
    """A track is a list of pieces, each with its time in seconds and its samples at 48 kHz."""
    with av.open(str(path), "w", options=options) as container:
        codec = codec or CODECS.get(path.suffix, "libopus")
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in tracks]
        packets = _picture(container, picture_seconds) if picture_seconds else []
        for number, (stream, pieces) in enumerate(zip(streams, tracks, strict=True), 1):
            stream.metadata["title"] = f"speaker {number}"
            packets += _timed_packets(stream, pieces)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def _timed_packets(stream, pieces):
    """The sound is encoded without its gaps, and then each packet is moved to the time of its piece."""
    frame = av.AudioFrame.from_ndarray(np.concatenate([sound for _, sound in pieces])[None], "fltp", "mono")
    frame.rate = RATE
    frame.pts = 0
    frame.time_base = Fraction(1, RATE)
    packets = [*stream.encode(frame), *stream.encode(None)]
    starts = np.cumsum([0, *(len(sound) for _, sound in pieces[:-1])])
    for packet in packets:
        piece = max(int(np.searchsorted(starts, packet.pts, "right")) - 1, 0)
        shift = round(pieces[piece][0] * RATE) - int(starts[piece])
        packet.pts += shift
        packet.dts += shift
    return packets


def _picture(container, seconds):
    stream = container.add_stream("mpeg4", 2, width=16, height=16)
    packets = []
    for index in range(2 * seconds):
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
        frame.pts = index
        packets += stream.encode(frame)
    return [*packets, *stream.encode(None)]
