"""The order of a series of files, from their names."""

import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gapless._formats.slice_order import in_order

quickly = settings(max_examples=60, derandomize=True, deadline=None)
forms = st.sampled_from(["{}.tif", "tilt_{}.tif", "run2/x={}_v1.5.ome.tif", "{}/image.TIFF"])


def files(stems):
    return [f"{stem}.tif" for stem in stems.split()]


@st.composite
def even_series(draw):
    form, start = draw(forms), draw(st.integers(-200, 200))
    step, unit = draw(st.integers(1, 30)), draw(st.sampled_from([1, 4, 10]))
    values = [start + step * n for n in range(draw(st.integers(5, 30)))]
    return [form.format(value if unit == 1 else value / unit) for value in values]


@quickly
@given(even_series(), st.randoms())
def test_an_even_series_is_sorted_by_value(names, random):
    assert in_order(random.sample(names, len(names))) == names


@quickly
@given(even_series(), st.integers(0))
def test_any_slice_missing_from_within_a_series_is_noticed(names, pick):
    place = 1 + pick % (len(names) - 2)
    with pytest.raises(ValueError, match="is missing between") as caught:
        in_order(names[:place] + names[place + 1 :])
    assert f"{names[place - 1]!r} and {names[place + 1]!r}" in str(caught.value)


def dated(form, count, start=(2023, 11, 20), hours=24, is_kept=lambda _: True):
    times = (datetime.datetime(*start) + datetime.timedelta(hours=hours * n) for n in range(count))
    return [f"sst_{time:{form}}.nc" for time in times if is_kept(time)]


def monthly(form, count, year=2019):
    return [f"sst_{datetime.date(year + n // 12, n % 12 + 1, 15):{form}}.nc" for n in range(count)]


@pytest.mark.parametrize("form", ["%Y%m%d", "%y%m%d", "%Y-%m-%d", "%Y%j"])
@pytest.mark.parametrize(
    "is_kept",
    [
        lambda _: True,
        lambda day: day.weekday() < 5,
        lambda day: day.weekday() < 6,
        lambda day: 4 <= day.month <= 10,
        lambda day: day.day < 31 and day.month > 2 and day.year == 2024,
        lambda day: (day.month, day.day) != (2, 29),
    ],
    ids=["daily", "weekdays", "but sundays", "summers", "360 days", "365 days"],
)
def test_days_that_begin_with_the_year_are_sorted(form, is_kept):
    names = dated(form, 750, is_kept=is_kept)
    assert in_order(names[::-1]) == names


@pytest.mark.parametrize(
    "form", ["%Y%m%d%H", "%Y%m%d%H%M", "%Y-%m-%d_%H:%M:%S", "%Y%m%d_%H", "%y%m%d_%H%M%S"]
)
@pytest.mark.parametrize("hours", [1, 6])
def test_hours_may_begin_within_a_day_but_lack_none(form, hours):
    names = dated(form, 100, (2019, 12, 30, 18), hours)
    assert in_order(names[::-1]) == names
    with pytest.raises(ValueError, match=f"missing between '{names[39]}' and '{names[41]}'"):
        in_order(names[:40] + names[41:])


@pytest.mark.parametrize(
    "names",
    [
        *(dated(form, 60) for form in ("%Y%m%d", "%y%m%d", "%Y-%m-%d", "%Y%j", "%Y%m%d_v1")),
        dated("%m-%d-%Y", 40),
        *(
            monthly(form, 40, year)
            for form in ("%Y%m", "%Y_%m", "%Y-%m-%d")
            for year in (1850, 2019)
        ),
    ],
    ids=lambda names: names[0],
)
def test_a_long_series_may_lack_no_day_or_month(names):
    assert in_order(names[::-1]) == names
    with pytest.raises(ValueError, match=f"missing between '{names[19]}' and '{names[21]}'"):
        in_order(names[:20] + names[21:])


@pytest.mark.parametrize("form", ["A%Y%j", "%Y-%m-%d"])
@pytest.mark.parametrize(("first", "days"), [(1, 8), (9, 16), (1, 5), (3, 7)])
@pytest.mark.parametrize("begins_each_year", [True, False])
def test_a_series_in_steps_of_several_days_may_lack_none(form, first, days, begins_each_year):
    count = len(range(first, 366, days))
    years = [(2019, count), (2020, count), (2021, 5)] if begins_each_year else [(2019, 2 * count)]
    names = [name for year, n in years for name in dated(form, n, (year, 1, first), 24 * days)]
    assert in_order(names[::-1]) == names
    for place in (3, count - 1, count, count + 9):
        with pytest.raises(ValueError, match=f"missing between '{names[place - 1]}' and"):
            in_order(names[:place] + names[place + 1 :])


@pytest.mark.parametrize(
    "is_kept",
    [
        lambda day: day.day in (1, 11, 21),
        lambda day: day.day in (1, 16),
        lambda day: day.day in (1, 15),
        lambda day: day.day in (1, 6, 11, 16, 21, 26),
        lambda day: day.day in (1, 8, 15, 22),
        lambda day: day.weekday() in (0, 2, 4),
        lambda day: day.weekday() == 0 and 4 <= day.month <= 10,
    ],
)
def test_parts_of_months_and_of_weeks_have_no_gaps(is_kept):
    names = dated("%Y%m%d", 900, is_kept=is_kept)
    assert in_order(names[::-1]) == names


@pytest.mark.parametrize(
    "names",
    [
        *(dated(form, 200) for form in ("%d%m%Y", "%d.%m.%y", "%m-%d-%y", "%m_%d_%Y")),
        *(monthly(form, 40) for form in ("%m%Y", "%m-%Y", "%d%m%y", "%m-%y")),
        *(monthly(form, 24) for form in ("%m%Y", "%m-%Y", "%d.%m.%Y", "%m-%y")),
    ],
    ids=lambda names: f"{names[0]}-{len(names)}",
)
def test_dates_that_end_with_the_year_need_a_list(names):
    with pytest.raises(ValueError, match=r"ambiguous.*a list of the paths"):
        in_order(names)


@pytest.mark.parametrize(
    "names",
    [
        dated("%d-%m-%Y", 200, (2024, 1, 1), is_kept=lambda day: day.day <= 5),
        dated("%d_%m_%Y", 60, (2024, 6, 1), is_kept=lambda day: day.day <= 10),
        dated("%m-%d-%Y", 700, is_kept=lambda day: day.day == 1 and 6 <= day.month <= 8),
        dated("%m-%Y", 700, is_kept=lambda day: day.day == 1 and 6 <= day.month <= 8),
    ],
    ids=lambda names: names[0],
)
def test_dates_that_form_a_full_grid_are_not_taken_for_counts(names):
    with pytest.raises(ValueError, match=r"ambiguous.*a list of the paths"):
        in_order(names)


@pytest.mark.parametrize("form", ["%d-%m", "%d.%m", "%d%m", "%m-%d", "%m%d"])
@pytest.mark.parametrize("start", [(2023, 1, 2), (2023, 5, 29), (2023, 12, 28)])
@pytest.mark.parametrize(("count", "days"), [(6, 1), (12, 1), (45, 1), (12, 7), (340, 1)])
def test_days_without_a_year_are_never_stacked_out_of_order(form, start, count, days):
    names = dated(form, count, start, 24 * days)
    if sorted(names) == names:
        assert in_order(names[::-1]) == names
    else:
        with pytest.raises(ValueError, match="a list of the paths"):
            in_order(names)


@pytest.mark.parametrize(
    ("form", "count", "seconds"),
    [
        ("member_{:02}_{}", 10, range(1990, 2021)),
        ("scan_{}_{}", 8, range(2000, 2004)),
        ("ens{}_{}", 5, range(2000, 2010)),
        ("pos_{:02}_{:02}", 12, range(2, 6)),
        ("pos_{:02}_{:02}", 12, range(1, 6)),
        ("exp_01_{:02}_{:02}", 8, range(2, 6)),
        ("tile_{:02}_{:02}_2048", 4, range(1, 5)),
        ("s{}e{}", 8, range(5, 20, 5)),
        ("f{}p{}", 3, range(5, 30, 10)),
    ],
)
def test_a_grid_of_two_counts_is_read_from_left_to_right(form, count, seconds):
    names = [form.format(n + 1, second) + ".tif" for n in range(count) for second in seconds]
    assert in_order(names[::-1]) == names


@quickly
@given(st.lists(st.text("019-+._ eép,/(", max_size=7), max_size=5, unique=True))
def test_any_names_are_kept_or_refused_with_the_way_on(names):
    try:
        outcome = sorted(in_order(names)) == sorted(names)
    except ValueError as error:
        outcome = "a list of the paths" in str(error)
    assert outcome


@pytest.mark.parametrize(
    "stems",
    [
        "s-8 s-9 s-10",
        "3-1 3-2 3-3",
        "t_-30 t_-20 t_-10",
        "t_-1.5 t_-0.75 t_+0 t_+0.75",
        "d0.1 d0.2 d0.25 d0.5 d1.0",
        "1 1.5 2",
        "k1e-03 k5e-03 k1e-02",
        "v1.8 v1.9 v1.10 v1.11",
        "1.2.9 1.2.10 1.3.0",
        "1.001 1.002 1.003 2.001 2.002 2.003",
        "scan scan_1 scan_2",
        "run3.ome run3_1.ome run3_2.ome",
        "scan scan(2) scan(3)",
        "t8 t09 T10",
        "a b c",
        "A1 A2 B1 B2",
        "z1_t1 z1_t2 z2_t1 z2_t2 z10_t1 z10_t2",
        "day1/1 day1/2 day2/1 day2/2 day2/3",
        "0/0 0/1 1/0 1/1 2/0",
        "ts_1_0.0 ts_2_3.0 ts_3_-3.0 ts_4_6.0 ts_5_-9.0",
        "a_-60 a_-45 a_-20 a_0 a_20 a_45 a_60",
        "e1 e2 e4 e8 e16",
        "20240129 20240130 20240131 20240201 20240202",
        "2024-01-04 2024-01-05 2024-01-08 2024-01-09",
        "20240105_101500 20240105_101501 20240105_101503 20240105_101504",
        "1700000000 1700000001 1700000003 1700000004",
        "1230 1240 1250 1300 1310 1320",
        "240120 240212 240305",
        "100512 100547 100903 101130",
        "01_01_01 01_01_02 01_02_01 01_02_02 02_01_01 02_01_02",
        "03_05 03_06 04_05 04_06",
        "01_01 01_02 02_01 02_02 02_03 03_01",
        "05_05_05 05_05_06 05_06_05 05_06_06 06_05_05 06_05_06 06_06_05 06_06_06",
        "09-17-28 09-17-43 09-18-13",
        "01-27-53 01-28-23 01-28-53 01-29-23 01-29-53 01-30-23 01-30-53",
        "2023-12-21 2023-12-22 2023-12-26 2023-12-27 2023-12-28",
        "20240227 20240228 20240301 20240302 20240303",
        "2023-06 2023-07 2023-08 2024-06 2024-07 2024-08",
        "0p5 1p0 1p5 2p0 2p5 3p0 3p5",
        "z_.25 z_.5 z_.75",
        "z_\N{MINUS SIGN}10 z_\N{MINUS SIGN}5",
        "s1p8 s1p9 s1p10 s2p8 s2p9 s2p10",
        "0,0 0,512 0,1024 512,0 512,512 512,1024",
        "1_5 1_25 1_125",
        "0000 0600 1200 1800",
        "001 010 100 500",
        "s01e01 s01e02 s02e01",
        "s1e5 s1e10",
        "2024-03-07 2024-03-08 2024-03-09 2024-03-11 2024-03-12",
        "20200103 20200119 20200204 20200307 20200323 20200408",
        "185006 185007 185008 185106 185107 185108",
        "a_0000 a_0300 a_2100",
        "100 200 850 925",
        "000 010 020 999",
    ],
)
def test_names_in_their_order(stems):
    assert in_order(files(stems)[::-1]) == files(stems)


@pytest.mark.parametrize(
    "stems",
    [
        "0 1 3",
        "0 1 2 3 900 901 902",
        "0.00 0.33 0.67 1.33 1.67",
        "v1.8 v1.9 v1.10 v1.12",
        "scan scan_2 scan_3",
        "20240105_0001 20240105_0002 20240105_0004",
        "1/0 1/1 1/2 2/4 2/5",
        "z1_t1 z1_t2 z2_t1 z3_t1 z3_t2",
        "z1_t1 z1_t2 z2_t1 z2_t2 z4_t1 z4_t2",
        "1_0.37 2_0.11 4_0.52 5_0.2",
        "2023-11 2023-12 2024-02 2024-03",
        "0101 0102 0104",
        "0526 0527 0528 0529 0530 0531 0601 0603 0604 0605 0606",
    ],
)
def test_names_with_a_gap(stems):
    with pytest.raises(ValueError, match="is missing between"):
        in_order(files(stems))


@pytest.mark.parametrize(
    "stems",
    [
        "t1 t01 t2",
        "t1 T1",
        "t1 t1.ome",
        "dark_1 flat_1 scan_1",
        "red green blue",
        "scan_1 scan_2 overview",
        "scan scan_0 scan_1",
        "tilt-10 tilt0 tilt10",
        "x_-0 x_-1 x_-2",
        "1.5 1.10 1.15",
        "1.9 1.11",
        "31-01-2024 01-02-2024",
        "0.37_1 0.11_2 0.52_3",
        "05-01-24 20-02-24 13-04-24",
        "0p25 0p5",
        "i_9998 i_9999 i_0001 i_0002",
        "t_235958 t_235959 t_000000",
        "22-10-05 23-11-40 00-09-12 01-10-30",
        "05_01_24 20_02_24 14_03_24",
        "05-01-24_10-05-12 20-02-24_10-07-47 13-04-24_10-09-03",
        "1e3 5e3 1e4",
        "11-2023 12-2023 01-2024 02-2024",
        "112023 122023 012024 022024",
        "11-23 12-23 01-24 02-24",
        "v20190101_11-2023 v20190101_12-2023 v20190101_01-2024",
        "30012024 31012024 01022024 02022024",
        "300120241800 310120240600 310120241800 010220240600",
        "30-01-24 31-01-24 01-02-24 02-02-24",
        "12-30-2023 12-31-2023 1-1-2024",
        "0p25 0p5 0p75 1p0",
        "t_-0p75 t_-0p5 t_-0p25 t_0p0",
        "0,25 0,5 0,75 1,0",
        "20240105_0p25 20240105_0p5 20240105_0p75 20240106_0p25 20240106_0p5 20240106_0p75",
        "z_0_25 z_0_5 z_0_75 z_1_0",
        "5e3 1e4 1.5e4",
        "30-01-2024 31-01-2024 02-02-2024 03-02-2024",
        "0p25 0p5 1p0 1p25",
        "t_-1p5 t_-1p0 t_-0p5",
        "f1p1 f1p2 f1p3 f1p15",
        "01-2023 07-2023 01-2024 07-2024",
        "991230 991231 000101",
    ],
)
def test_names_whose_order_is_open_to_doubt(stems):
    with pytest.raises(ValueError, match=r"ambiguous.*a list of the paths"):
        in_order(files(stems))
