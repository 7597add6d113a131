"""What to tell the user when a result depends on the cut."""

from gapless._arrays.cut.subject import Subject
from gapless._arrays.cut.trials import Sample
from gapless._arrays.fold import Combine
from gapless._arrays.targets import label, parts_of
from gapless._core import nests
from gapless._core.spelling import option


def refusal(
    subject: Subject, combine: Combine | None, maker: str, sample: Sample, number: int, leaf: int,
    difference: str, rows: str = "",
) -> str:  # fmt: skip
    """`number` is the cut's, and `leaf` that of the part of the result that differs.

    `rows` names what was compared, if that is not the sample's own chunk.
    """
    cut, form = subject.tiles.cuts[number], sample.result.form
    chunk = subject.tiles.chunk(sample.item)
    keys = [key for key, part in parts_of(form).items() for _ in nests.leaves(part)]
    what = label("result", keys[leaf])
    rows = rows or f"The chunk from {chunk.start} to {chunk.stop}"
    seen = (
        f"The {what} of {maker} depends on where axis {cut.axis} is cut. "
        f"{rows}, in one piece and in two"
    )
    if combine is not None:
        return (
            f"{seen} that were {'added' if combine.adds else 'combined'}, gave "
            f"{difference}. Pass the combine that suits fn, such as combine=np.maximum for a "
            "maximum; for a mean, return a sum and a count. If fn needs a mean or a maximum, get "
            "that from an earlier reduce. To accept the cut, pass both a chunk and a combine of "
            "your own."
        )
    if subject.blends:
        return (
            f"{seen}, gave {difference}. With {option('blend')} the halos count, so looking "
            "at neighbours depends on the size of the tiles. Choose that size yourself, as "
            f"with {option('chunk', cut.step)}, or leave out {option('blend')}."
        )
    reach = max(cut.low, cut.high)
    halo = f"a {option('halo')} wider than {reach}" if reach else option("halo=")
    return (
        f"{seen}, gave {difference}. Pass {halo} if it looks at neighbours, another "
        f"{option('axis')} if it works along this one, or {option('scale=')} or "
        f"{option('multiple_of=')} if it resamples or works in blocks. "
        "Get a total or a mean from gapless.reduce first. To accept the cut, pass a chunk of "
        f"your own, such as {option('chunk', cut.step)}."
    )
