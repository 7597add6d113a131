"""Seeded fuzzing. Damaged bytes give one kind of error, or what the reference makes of them."""

import struct

import numpy as np
import pytest

from gapless._codecs.batch import DamagedChunk, UnsupportedChunk
from gapless._codecs.coding import (
    Bitshuffle,
    Blosc,
    Coding,
    Crc32c,
    Fletcher32,
    Gzip,
    Lz4,
    Lz4Blocks,
    Lzf,
    Shuffle,
    Zlib,
    Zstd,
)
from tests.codecs.samples import (
    apply,
    decoded,
    encoded,
    imagecodecs,
    numcodecs,
    one_chunk,
    textured,
)

U1, U2 = np.dtype("u1"), np.dtype("u2")


def mutated(rng, stored):
    data = bytearray(stored)
    # Headers are few of the bytes, and most of the decisions.
    at = int(rng.integers(min(len(data), rng.choice([24, len(data), len(data)]))))
    match rng.integers(6):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + int(rng.integers(1, 9))]
        case 2:
            data[at:at] = rng.bytes(int(rng.integers(1, 9)))
        case 3:
            data[at : at + 4] = bytes([rng.choice([0, 0x7F, 0xFF])] * 4)
        case _:
            data[at] ^= 1 << int(rng.integers(8))
    return bytes(data)


def outcome(coding, stored, device):
    try:
        return decoded([one_chunk(coding, stored)], coding.chunk, device).tobytes()
    except DamagedChunk:
        return None


def by_liblz4(block, size):
    try:
        found = imagecodecs.lz4_decode(block, out=size)
    except imagecodecs.Lz4Error:
        return None
    return found if len(found) == size else None


def by_blosc(stored, size):
    if len(stored) < 16 or struct.unpack_from("<I", stored, 4)[0] != size:
        return None
    length = struct.unpack_from("<I", stored, 12)[0]
    try:
        return (
            bytes(numcodecs.Blosc().decode(stored[:length]))
            if 16 <= length <= len(stored)
            else None
        )
    except RuntimeError:
        return None


def by_bitshuffle(stored, size):
    """The plugin trusts the lengths, so liblz4 and NumPy stand in for it."""
    total, block = struct.unpack_from(">QI", stored)
    assert total == size
    at, parts, block = 12, [], block // 2 * 2 or 8192
    while length := min(block, size // 16 * 16):
        (count,) = struct.unpack_from(">I", stored, at)
        planes = np.frombuffer(by_liblz4(stored[at + 4 : at + 4 + count], length), U1)
        bits = np.unpackbits(planes, bitorder="little").reshape(16, -1)
        parts.append(np.packbits(bits.T.ravel(), bitorder="little").tobytes())
        at, size = at + 4 + count, size - length
    return b"".join(parts) + stored[at : at + size]


@pytest.mark.parametrize("size", [40, 3000, 20_000])  # in shared memory, and past it
def test_a_changed_lz4_block_is_refused_or_read_as_liblz4_reads_it(device, size):
    rng, coding = np.random.default_rng(size), Coding((size,), U1, (Lz4(),))
    refused = stricter = 0
    for turn in range(300):
        if turn % 30 == 0:
            sound = imagecodecs.lz4_encode(textured((size,), U1, turn).tobytes())
        block = mutated(rng, sound)
        found, wanted = (
            outcome(coding, struct.pack("<I", size) + block, device),
            by_liblz4(block, size),
        )
        assert found in (None, wanted)
        refused += found is None
        stricter += found != wanted  # liblz4 lets a distance of 0 pass, which the format forbids
    assert 50 < refused < 290
    assert stricter < 30


def sequence(literals, distance=None, length=4):
    def more(n):
        return b"" if n < 15 else b"\xff" * ((n - 15) // 255) + bytes([(n - 15) % 255])

    token = bytes([min(len(literals), 15) << 4 | min(length - 4, 15)])
    match = b"" if distance is None else struct.pack("<H", distance) + more(length - 4)
    return token + more(len(literals)) + literals + match


def test_every_kind_of_match_is_read_as_liblz4_reads_it(device):
    rng = np.random.default_rng(0)
    lengths = [0, 1, 14, 15, 31, 32, 33, 47, 130, 270, 520, 1100]
    for count in [1, 2, 5, 20, 150] * 8:
        block, size = b"", 0
        for literals, length in rng.choice(lengths, (count, 2)).tolist():
            size += (literals := max(literals, not size))
            distance = min(size, int(rng.choice([1, 2, 3, 16, length + 3, length + 4, 5000])))
            block += sequence(rng.bytes(literals), distance, length + 4)
            size += length + 4
        block, size = block + sequence(rng.bytes(12)), size + 12
        found = outcome(Coding((size,), U1, (Lz4(),)), struct.pack("<I", size) + block, device)
        assert found == by_liblz4(block, size) is not None


@pytest.mark.parametrize(
    "block",
    [
        sequence(bytes(65)),
        sequence(bytes(63)),
        sequence(bytes(64))[:-1],
        sequence(bytes(64)) + b"\0",
        sequence(bytes(8), 0, 44) + sequence(bytes(12)),
        sequence(bytes(8), 9, 44) + sequence(bytes(12)),
        sequence(bytes(8), 8, 56) + sequence(b""),
        sequence(bytes(8), 8, 44),
        sequence(bytes(8), 8, 5000) + sequence(bytes(12)),
        b"\xf0" + b"\xff" * 70,
        bytes(20_000),
        b"",
    ],
    ids=range(12),
)
def test_an_lz4_block_that_breaks_a_rule_is_damaged(device, block):
    assert outcome(Coding((64,), U1, (Lz4(),)), struct.pack("<I", 64) + block, device) is None


@pytest.mark.parametrize(
    ("steps", "reference"),
    [
        ((Bitshuffle(2, block=512),), by_bitshuffle),
        ((Blosc(block=1024),), by_blosc),
        ((Blosc(shuffle="bit"),), by_blosc),
        ((Blosc(level=0),), by_blosc),
        ((Shuffle(2), Lz4Blocks(1000)), None),
        ((Bitshuffle(2, None),), None),
    ],
)
def test_the_card_the_host_and_the_reference_agree_on_a_changed_chunk(card, steps, reference):
    rng, array = np.random.default_rng(1), textured((2051,), U2)
    coding = Coding(array.shape, U2, steps)
    sound, refused = encoded(coding, array), 0
    for _ in range(250):
        stored = mutated(rng, sound)
        found = outcome(coding, stored, "cpu")
        try:
            assert outcome(coding, stored, card) == found
        except UnsupportedChunk:
            assert isinstance(steps[0], Blosc)
            assert stored[2] != sound[2]  # it names another codec now
        refused += found is None
        if found is not None and reference is not None:
            assert found == reference(stored, array.nbytes)
    assert 20 < refused < 250


@pytest.mark.parametrize(
    "steps",
    [
        (Zstd(),),
        (Zlib(),),
        (Gzip(),),
        (Lzf(),),
        (Blosc("blosclz"),),
        (Bitshuffle(2), Zstd(), Lz4()),
    ],
)
def test_the_libraries_survive_a_changed_chunk(steps):
    rng, array = np.random.default_rng(2), textured((2051,), U2)
    coding = Coding(array.shape, U2, steps)
    sound = encoded(coding, array)
    assert sum(outcome(coding, mutated(rng, sound), "cpu") is None for _ in range(300)) > 100
    assert outcome(coding, sound, "cpu") == array.tobytes()


@pytest.mark.parametrize("step", [Zstd(), Zlib(), Lzf(), Lz4(), Blosc(), Bitshuffle(2), Shuffle(2)])
@pytest.mark.parametrize("length", [1000, 1016])
def test_a_chunk_of_another_size_is_damaged(step, length):
    stored = apply(step, bytes(length), 2)
    assert outcome(Coding((504,), U2, (step,)), stored, "cpu") is None


@pytest.mark.parametrize("checksum", [Fletcher32(), Crc32c()])
@pytest.mark.parametrize("size", [1, 2, 9, 511, 513, 70_001])
def test_a_stored_checksum_is_verified(device, checksum, size):
    coding = Coding((size,), U1, (checksum,))
    for data in (bytes(size), b"\xff" * size, np.random.default_rng(size).bytes(size)):
        stored = bytearray(apply(checksum, data, 1))
        assert outcome(coding, stored, device) == data
        stored[size // 2] ^= 4
        assert outcome(coding, stored, device) is None


def test_zstd_that_is_plainly_unsound_does_not_reach_nvcomp():
    coding, data = Coding((1000,), U1, (Zstd(),)), bytes(range(250)) * 4
    sound = apply(Zstd(), data, 1)
    for stored, reason in [(sound[:-1], "not whole"), (apply(Zstd(), data[1:], 1), "wrong length")]:
        with pytest.raises(DamagedChunk, match=f"zstd frame .*{reason}"):
            decoded([one_chunk(coding, stored)], (1000,), "sim")
    with pytest.raises(UnsupportedChunk, match="checksum"):
        outcome(coding, numcodecs.Zstd(checksum=True).encode(data), "sim")
    assert outcome(coding, sound[:-1] + b"\0", "sim") is None
