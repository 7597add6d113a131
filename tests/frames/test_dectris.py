import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from senders import compress, counts, image, message, pushing, sending, series, tagged
from support import assert_same, host, notes, wait_until

import gapless as gl
from gapless._codecs import card as card_decoder
from gapless._codecs import host as host_decoder
from gapless._frames import dectris_connection, dectris_messages
from gapless._frames import messages as zeromq

cbor2 = pytest.importorskip("cbor2")

LINES = [{}, {"batch": 4}, {"batch": 4, "wait": 5}, {"before": lambda item: item}, {"depth": 1}]


def detector(messages):
    return sending(messages, "dectris")


def pixels(address, device, got=None, frames=None, **options):
    got = [] if got is None else got
    source = gl.frames(address, timeout=20, **(frames or {}))
    got.extend(y for _, y in gl.stream(lambda item: item, source, **options, device=device))
    return np.array(got)


@pytest.mark.parametrize("options", LINES, ids="-".join)
@pytest.mark.parametrize(
    ("algorithm", "dtype"), [("bslz4", "u2"), ("bslz4", "u4"), ("lz4", "u1"), (None, "f4")]
)
def test_a_series_gives_its_images_and_ends(device, options, algorithm, dtype):
    x = counts(6, dtype=dtype)
    with detector(series(x, algorithm=algorithm)) as address:
        frames = gl.frames(address)
        results = list(gl.stream(lambda item: item, frames, **options, device=device))
    assert_same(np.array([y for _, y in results]), x)
    assert results[5][0] == {
        "type": "image", "series_id": 1, "series_unique_id": "id-1", "image_id": 5
    }  # fmt: skip
    assert (frames.start["number_of_images"], frames.missing) == (6, 0)


@pytest.mark.parametrize("name", ["bslz4_16bit", "lz4_8bit"])
@pytest.mark.parametrize("batch", [None, 2])
def test_real_messages_give_the_pixels_that_the_makers_package_gives(data, name, device, batch):
    decompress = pytest.importorskip("dectris.compression").decompress
    real = (data / "dectris" / f"{name}.cbor").read_bytes()
    fields = dict(cbor2.loads(real[3:]))
    channels, names = fields.pop("data"), {k: v for k, v in fields.items() if "_id" in k}
    ends = [cbor2.dumps({"type": kind, **names}) for kind in ("start", "end")]
    for channel in (None, *list(channels)[1:]):
        shape, typed = channels[channel or next(iter(channels))].value
        algorithm, width, stored = typed.value.value
        dtype = {64: "u1", 69: "u2"}[typed.tag]
        expected = np.frombuffer(decompress(stored, algorithm, elem_size=width), dtype)
        with detector([ends[0], real, real, ends[1]]) as address:
            frames = gl.frames(address, channel=channel)
            results = list(gl.stream(lambda item: item, frames, batch=batch, device=device))
        assert [header for header, _ in results] == [fields, fields]
        assert_same(results[1][1], expected.reshape(shape))


def test_the_start_message_can_be_had_first_and_its_arrays_are_decoded(no_leaks):
    x, flat = counts(2), counts(1, dtype="f4")[0]
    messages = series(x, flatfield={"threshold_1": tagged(flat)}, user_data=[b"raw", None])
    messages[1] = message("image", data={"a": tagged(x[0])}, user_data={"roi": tagged(x[1], None)})
    messages[2] = message("image", data={"a": tagged(x[1])})
    with detector(messages) as address, gl.frames(address) as frames:
        assert_same(frames.start["flatfield"]["threshold_1"], flat)
        assert frames.start["user_data"] == [b"raw", None]
        (header, first), (_, second) = frames
    assert_same(np.array([first, second]), x)
    assert_same(header["user_data"]["roi"], x[1])


@pytest.mark.parametrize(("batch", "packs"), [(None, 8), (4, 2)])
def test_frames_reach_the_card_compressed_and_a_batch_is_decoded_together(
    card, batch, packs, monkeypatch
):
    x, calls, pack = counts(8), [], card_decoder.pack
    monkeypatch.setattr(host_decoder, "decode", None)
    monkeypatch.setattr(card_decoder, "pack", lambda *given: calls.append(1) or pack(*given))
    with detector(series(x)) as address:
        assert_same(pixels(address, card, batch=batch), x)
    assert len(calls) == packs


def test_a_batch_may_mix_ways_of_compression(device):
    x = counts(4)
    messages = series(x)
    messages[2:4] = image(1, x[1], algorithm="lz4"), image(2, x[2], algorithm=None)
    with detector(messages) as address:
        assert_same(pixels(address, device, batch=4), x)


def test_prefetch_and_reduce_take_a_series(device):
    x = counts(5)
    with detector(series(x)) as address:
        batches = gl.prefetch(gl.frames(address), batch=3, device=device)
        assert_same(np.concatenate([host(frames) for _, frames in batches]), x)
    with detector(series(x)) as address:
        total = gl.reduce(lambda item: item[1], gl.frames(address), device=device)
    assert_same(total, x.sum(0))


def spoilt(frame, start, stop):
    stored = bytearray(compress(frame, "bslz4"))
    stored[start:stop] = b"\xff" * (stop - start)
    return image(0, frame, stored=bytes(stored))


FRAME = counts(1)[0]
FAULTS = {
    "no CBOR": (lambda: image(0, FRAME)[:-9], "is no CBOR"),
    "bad text": (lambda: b"\xa1\x64type\x61\xff", "is no CBOR"),
    "empty": (lambda: b"", "is no CBOR"),
    "no map": (lambda: cbor2.dumps([1]), "no map with a type"),
    "no data": (lambda: message("image"), "has no data"),
    "other series": (lambda: image(0, FRAME, series=2), r"belongs to series \(2, 'id-2'\)"),
    "other end": (lambda: message("end", 2), "belongs to series"),
    "second start": (lambda: message("start"), "of type 'start'"),
    "vast": (lambda: image(0, FRAME, shape=(1 << 40, 9)), "more than max_bytes"),
    "other shape": (lambda: image(0, FRAME, shape=(40, 131)), "10400 bytes for an array"),
    "other codec": (lambda: image(0, FRAME, algorithm="zip", stored=b"x"), "compressed as"),
    "other channel": (lambda: message("image", data={"b": tagged(FRAME)}), "no channel="),
    "damaged framing": (lambda: spoilt(FRAME, 12, 16), "Frame 6 .* is damaged"),
    "damaged block": (lambda: spoilt(FRAME, 16, 200), "Frame 6 .* is damaged"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_message_is_an_error_after_every_whole_frame(fault, no_leaks):
    x, got, (make, words) = counts(9), [], FAULTS[fault]
    messages = series(x)
    messages[7] = make()
    with detector(messages) as address, pytest.raises(gl.FrameError, match=words):
        pixels(address, "sim", got, batch=4)
    assert_same(np.array(got), x[:6])


@pytest.mark.parametrize("options", LINES, ids="-".join)
@pytest.mark.parametrize("damage", [{0: 16}, {4: 12}, {5: 16, 7: 12}, {2: 12, 9: 16}], ids=str)
def test_the_first_damaged_frame_is_named_and_all_before_it_are_delivered(device, options, damage):
    x, got, first = counts(14), [], min(damage)
    messages = series(x)
    for number, start in damage.items():
        messages[1 + number] = spoilt(x[number], start, 16 if start == 12 else 200)
    with detector(messages) as address, pytest.raises(gl.FrameError) as raised:
        pixels(address, device, got, **options)
    assert f"Frame {first} from" in str(raised.value)
    assert notes(raised.value).endswith(f"on item {first}")
    assert_same(np.array(got, "u2").reshape(-1, *FRAME.shape), x[:first])


def test_a_series_that_was_joined_late_or_lacks_the_channel_is_refused():
    messages = series(counts(1))
    with detector(messages[1:]) as address, pytest.raises(gl.FrameError, match="as the start"):
        pixels(address, "cpu")
    with detector(messages) as address, pytest.raises(gl.FrameError, match="threshold_1"):
        pixels(address, "cpu", frames={"channel": "threshold_2"})


def test_a_silent_detector_is_a_timeout_after_the_whole_frames():
    got = []
    with detector(series(counts(2))[:-1]) as address:
        frames = gl.frames(address, timeout=0.5)
        with pytest.raises(gl.Timeout, match="frame 2"):
            got.extend(gl.stream(lambda item: item, frames, batch=4, device="sim"))
    assert len(got) == 2


def test_images_that_never_came_are_counted_at_the_end():
    messages = series(counts(6))
    with detector(messages[:2] + messages[4:6] + messages[7:]) as address:
        frames = gl.frames(address)
        with pytest.warns(RuntimeWarning, match="3 of the 6 images"):
            assert [header["image_id"] for header, _ in frames] == [0, 3, 4]
    assert frames.missing == 3


def test_a_second_pass_gets_the_series_that_had_already_begun(no_leaks):
    x = counts(4)
    with detector(series(x[:2]) + series(x[2:], 2)) as address, gl.frames(address) as frames:
        reading = iter(frames)
        first = [frame for _, frame in itertools.islice(reading, 2)]
        # libzmq shows nothing of what lies behind the next message.
        threading.Event().wait(0.2)
        assert list(reading) == []
        assert_same(np.array(first + [frame for _, frame in frames]), x)
        assert frames.start["series_id"] == 2


def test_a_finished_series_leaves_no_receiver_to_share_the_next():
    x = counts(3)
    with pushing("dectris") as (sender, address):
        kept = []
        for number in (1, 2):
            kept.append(gl.frames(address, timeout=20))
            wait_until(lambda: not sender.poll(0, 2), 0.001)
            send = threading.Thread(target=lambda n=number: list(map(sender.send, series(x, n))))
            send.start()
            assert_same(np.array([frame for _, frame in kept[-1]]), x)
            send.join()


def whole(frames):
    return np.array([y for _, y in gl.stream(lambda item: item, frames, device="sim")])


def arrived(frames):
    """Wait until libzmq holds what has been sent. It shows nothing behind the next message."""
    assert frames.start
    threading.Event().wait(0.2)
    return frames


@pytest.mark.parametrize("ending", ["end", "break", "timeout"])
def test_a_with_block_stays_connected_between_series(ending, no_leaks):
    x = counts(4)
    first = series(x[:2])
    with pushing("dectris") as (sender, address), gl.frames(address, timeout=1) as frames:
        results = gl.stream(lambda item: item, frames, before=lambda item: item, device="sim")
        early = threading.Thread(target=lambda: list(map(sender.send, first[:2])))
        early.start()
        assert_same(next(results)[1], x[0])
        early.join()
        if ending == "end":
            list(map(sender.send, first[2:]))
            assert len(list(results)) == 1
        elif ending == "timeout":
            with pytest.raises(gl.Timeout):
                list(results)
        results.close()
        # No receiver is connected anew before the next pass, so these can only go to the old one.
        sender.sndtimeo = 1000
        list(map(sender.send, first[2:] * (ending != "end") + series(x[2:], 2)))
        assert_same(whole(frames), x[2:])


@pytest.mark.parametrize("leaving", ["dropped", "closed", "kept"])
@pytest.mark.parametrize("taken", [1, 3], ids=["left early", "read to its end"])
def test_a_series_that_had_begun_goes_to_the_next_frames_of_that_address(leaving, taken, no_leaks):
    x = counts(4)
    with detector(series(x[:2]) + series(x[2:], 2)) as address:
        old = arrived(gl.frames(address))
        with gl.stream(lambda item: item, old, depth=1, device="sim") as results:
            assert len(list(itertools.islice(results, taken))) == min(taken, 2)
        if leaving == "closed":
            old.close()
        elif leaving == "dropped":
            del old, results
        new = gl.frames(address, timeout=2)
        assert new.start["series_id"] == 2
        if leaving != "dropped":
            old.close()
        assert_same(whole(new), x[2:])


def test_a_series_that_had_begun_and_that_nobody_takes_is_reported(monkeypatch, no_leaks):
    monkeypatch.setattr(dectris_connection, "_PATIENCE", 0.01)
    x = counts(2)
    with detector(series(x) + series(x, 2)) as address:
        frames = arrived(gl.frames(address))
        whole(frames)
        keeper = next(t for t in threading.enumerate() if t.name == "gapless-keep")
        with pytest.warns(RuntimeWarning, match="next series .* is lost"):
            frames.close(), keeper.join()


@given(st.data())
def test_any_change_to_a_message_is_read_or_refused(data):
    changed = bytearray(image(0, FRAME[:1, :16]))
    for _ in range(data.draw(st.integers(1, 3))):
        changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(st.integers(0, 255))
    try:
        fields, _ = dectris_messages.parse(memoryview(changed), cbor2)
    except dectris_messages.Malformed:
        return
    assert fields.keys() == dict(cbor2.loads(bytes(changed))).keys()


@pytest.mark.parametrize("options", [{"shape": 3}, {"dtype": "u2"}, {"offset": 1}, {"channel": 1}])
def test_options_that_do_not_suit_a_detector_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gl.frames("dectris://127.0.0.1:1", **options)


@pytest.mark.timeout(30)
@pytest.mark.filterwarnings("ignore:There has been no connection")
def test_a_detector_that_goes_during_a_series_is_an_error_after_its_frames(monkeypatch, no_leaks):
    monkeypatch.setattr(zeromq, "_LONG_ABSENCE", 0.05)
    x = counts(5)
    with detector(series(x)[:3]) as address:
        results = gl.stream(lambda item: item[1], gl.frames(address), device="cpu")
        assert_same(np.array([next(results), next(results)]), x[:2])
    with pytest.raises(gl.FrameError, match=r"was lost before frame 2.*Check the detector"):
        next(results)
